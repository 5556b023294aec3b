"""Interval bounds (Gowal et al. 2018). A Box takes a tensor's place in a model's own `forward`.

So the bounds follow the very operations that the model runs, and one that is not listed here stops them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, partialmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .relaxation import Link, Rule, lowest, through_relu, through_reshape, through_weights

# Twice fp32's unit roundoff, which leaves room for the higher-order terms and for our own rounding in fp64.
ROUNDOFF = 2.0**-23
UNDERFLOW = 2.0**-120


class UnboundedError(Exception):
    """Names an operation that has no rule."""


class Affine(NamedTuple):
    """The linear layer that a Box came from."""

    inputs: Box
    weight: Tensor
    bias: Tensor | None


@dataclass(eq=False)
class Box:
    """Every value lies within `radius` of `centre`. In fp64, that includes what fp32 arithmetic would make of it."""

    centre: Tensor
    radius: Tensor
    origin: Affine | None = None
    is_shared: bool = False  # with a view, so that an operation in place would have to change both
    link: Link | None = None  # in fp64, for tighter bounds

    @classmethod
    def between(cls, low: Tensor, high: Tensor) -> Box:
        return cls((high + low) / 2, (high - low) / 2)

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        return self.centre - self.radius, self.centre + self.radius

    @property
    def is_sound(self) -> bool:
        return self.centre.dtype == torch.float64

    def cast(self, value: Any) -> Any:
        return value.double() if self.is_sound and isinstance(value, Tensor) else value

    def rounding(self, terms: int) -> Tensor | float:
        """For each value, what it can add to the error of a sum of so many terms, in any order (Higham 2002, 3.1)."""
        if not self.is_sound:
            return 0
        return (self.centre.abs() + self.radius + UNDERFLOW) * _error_share(terms)

    def rounded(self, terms: int = 1) -> Box:
        return Box(self.centre, self.radius + self.rounding(terms)) if self.is_sound else self

    def lowest_margins(self, labels: Tensor) -> Tensor:
        """Of logits: the least by which each image's label leads each class; 0 for the label itself."""
        if self.origin is None:
            low, high = self.ends
            return (low.gather(1, labels[:, None]) - high).scatter(1, labels[:, None], 0)
        # Bounding each difference at once is tighter than bounding the logits apart.
        inputs, weight, _ = self.origin
        spread = torch.bmm((weight[labels, None] - weight).abs(), inputs.radius.to(weight.dtype)[..., None]).squeeze(2)
        if self.is_sound:
            error = (self.radius - inputs.radius @ weight.abs().T).clamp(min=0)
            spread = spread + error + error.gather(1, labels[:, None])
        return (self.centre.gather(1, labels[:, None]) - self.centre - spread).scatter(1, labels[:, None], 0)

    def tight_margins(self, labels: Tensor, rivals: Tensor) -> Tensor:
        """Of logits in fp64: the least by which each label leads one rival. It costs a backward pass."""
        weights = (F.one_hot(labels, self.shape[1]) - F.one_hot(rivals, self.shape[1])).to(self.centre)
        return (weights * self.centre).sum(1) + lowest(weights, self.radius, self.link)

    def linked(self, rule: Rule, inputs: Box) -> Box:
        """Rules work row by row."""
        if self.is_sound and min(self.dim(), inputs.dim()) > 1 and len(self) == len(inputs):
            self.link = Link(rule, inputs.radius, inputs.link)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        return _apply(function.__name__, function, *arguments, **options or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "dim", "size", "device"):
            return getattr(self.centre, name)
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(_apply, name, getattr(Tensor, name, None), self)

    def _operator(self, name: str, *others: Any) -> Any:
        return _apply(name, getattr(Tensor, name, None), self, *others)

    __add__ = __radd__ = partialmethod(_operator, "add")
    __mul__ = __rmul__ = partialmethod(_operator, "mul")
    __sub__, __truediv__ = partialmethod(_operator, "sub"), partialmethod(_operator, "div")
    __iadd__, __imul__ = partialmethod(_operator, "add_"), partialmethod(_operator, "mul_")
    __isub__, __itruediv__ = partialmethod(_operator, "sub_"), partialmethod(_operator, "div_")
    __getitem__, __bool__ = partialmethod(_operator, "__getitem__"), partialmethod(_operator, "a branch")
    __eq__ = __ne__ = partialmethod(_operator, "a comparison")

    def __len__(self) -> int:
        return len(self.centre)


def _error_share(terms: int) -> float:
    if terms * ROUNDOFF > 0.5:
        raise UnboundedError(f"a sum of {terms:,} terms")
    return terms * ROUNDOFF


def _moved(function: Any, box: Box, *arguments: Any, **options: Any) -> Box:
    """Values change places."""
    if any(isinstance(argument, torch.dtype) for argument in arguments):
        raise UnboundedError("a change of type")
    box.is_shared = True
    centre, radius = (function(part, *arguments, **options) for part in (box.centre, box.radius))
    return Box(centre, radius, is_shared=True)


def _view(function: Any, box: Box, *shape: Any, **options: Any) -> Box:
    moved = _moved(Tensor.reshape if function is Tensor.view else function, box, *shape, **options)
    return moved.linked(partial(through_reshape, box.shape), box)


def _relu(function: Any, box: Box) -> Box:
    return _monotone(function, box).linked(partial(through_relu, box.centre, box.radius), box)


def _monotone(function: Any, box: Box, *arguments: Any, **options: Any) -> Box:
    if options.get("return_indices"):
        raise UnboundedError("pooling with indices")
    return Box.between(*(function(end, *arguments, **options) for end in box.ends))


def _averaged(function: Any, box: Box, *arguments: Any, **options: Any) -> Box:
    """Sums with weights that are not negative."""
    centre = function(box.centre, *arguments, **options)
    terms = 4 * -(-box.centre.numel() // centre.numel()) + 8
    if function.__name__ == "avg_pool2d":  # whose windows may overlap
        terms += int(torch.tensor(arguments[0] if arguments else options["kernel_size"]).max()) ** 2
    return Box(centre, function(box.radius + box.rounding(terms), *arguments, **options))


def _weighted(function: Any, box: Box, weight: Tensor, bias: Tensor | None = None, *rest: Any, **options: Any) -> Box:
    weight, bias, terms = box.cast(weight), box.cast(bias), weight[0].numel() + 2
    if torch.is_autocast_enabled(kind := weight.device.type):  # once for both passes, which saves a fifth of a step
        weight = weight.to(torch.get_autocast_dtype(kind))
    centre = function(box.centre, weight, bias, *rest, **options)
    of_bias = bias.abs() * _error_share(terms) + UNDERFLOW if box.is_sound and bias is not None else None
    radius = function(
        box.radius + box.rounding(terms) if box.is_sound else box.radius, weight.abs(), of_bias, *rest, **options
    )
    outputs = Box(centre, radius, Affine(replace(box), weight, bias) if function is F.linear else None)

    def layer(inputs: Tensor, weights: Tensor) -> Any:
        return function(inputs, weights, None, *rest, **options)

    has_rows = function is F.linear or box.dim() == 4
    return outputs.linked(partial(through_weights, layer, weight, box.radius, radius), box) if has_rows else outputs


def _normalised(
    _function: Any,
    box: Box,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Box:
    """In training, by the statistics of the centres."""
    if mean is None or variance is None or (training and box.is_sound):
        raise UnboundedError("batch norm by the batch's own statistics")
    mean, variance, weight, bias = map(box.cast, (mean, variance, weight, bias))
    shape = (-1, *[1] * (box.centre.dim() - 2))
    if training:
        centre, _, scale = torch.native_batch_norm(box.centre, weight, bias, mean, variance, True, momentum, eps)
        # That scale passes no gradient, and training would then shrink the centres' spread for nothing.
        within = (0, *range(2, centre.dim()))
        scale = (box.centre.float().var(within, correction=0) + eps).rsqrt()
    else:
        centre, scale = F.batch_norm(box.centre, mean, variance, weight, bias, False, 0, eps), (variance + eps).rsqrt()
    scale = (scale if weight is None else scale * weight.abs()).view(shape).to(box.radius.dtype)
    if not box.is_sound:
        return Box(centre, box.radius * scale)
    constants = mean.abs().view(shape) * scale + (0 if bias is None else bias.abs().view(shape))
    return Box(centre, (box.radius + box.rounding(8)) * scale + constants * _error_share(8))


def _sum(function: Any, first: Any, second: Any) -> Box:
    box = first if isinstance(first, Box) else second
    (ours, our_radius), (theirs, their_radius) = (
        (part.centre, part.radius + part.rounding(1)) if isinstance(part, Box) else (box.cast(part), 0)
        for part in (first, second)
    )
    centre = ours - theirs if "sub" in function.__name__ else ours + theirs
    return Box(centre, torch.zeros_like(centre) + our_radius + their_radius).rounded(2)


def _scaled(function: Any, box: Any, factor: Any) -> Box:
    divides = "div" in function.__name__
    box, factor = (box, factor) if divides or isinstance(box, Box) else (factor, box)
    if isinstance(factor, Box):
        raise UnboundedError("a product of two activations")
    factor = 1 / box.cast(factor) if divides else box.cast(factor)
    return Box(box.centre * factor, box.radius * abs(factor)).rounded(2)


def _joined(function: Any, boxes: list[Box], *arguments: Any, **options: Any) -> Box:
    parts = zip(*((box.centre, box.radius) for box in boxes), strict=True)
    return Box(*(function(part, *arguments, **options) for part in parts))


def _dropout(_function: Any, box: Box, p: float = 0.5, training: bool = True, inplace: bool = False) -> Box:
    if training and p:
        raise UnboundedError("dropout that stays on")
    return box


def _unchanged(function: Any, box: Box, *arguments: Any, **options: Any) -> Box:
    if arguments or options.keys() - {"memory_format"}:
        raise UnboundedError("a change of type or device")
    if function.__name__ == "float":
        return box if box.is_sound else Box(box.centre.float(), box.radius.float())
    return _moved(function, box, **options)  # a copy or not, as the strides have it


_RULES: dict[Callable[..., Box], str] = {
    _moved: "unflatten permute transpose squeeze unsqueeze flip expand repeat __getitem__",
    _view: "view reshape flatten",
    _relu: "relu",
    _monotone: "relu6 hardtanh clamp clip max_pool2d adaptive_max_pool2d",
    _averaged: "avg_pool2d adaptive_avg_pool2d mean sum",
    _weighted: "linear conv2d",
    _normalised: "batch_norm",
    _sum: "add sub",
    _scaled: "mul div",
    _joined: "cat",
    _dropout: "dropout dropout2d",
    _unchanged: "to float contiguous",
    lambda _function, box: replace(box, is_shared=False): "clone",
}
RULE_OF = {name: rule for rule, names in _RULES.items() for name in names.split()}


def _apply(name: str, function: Any, *arguments: Any, **options: Any) -> Box:
    in_place = options.pop("inplace", False) or (name.endswith("_") and not name.endswith("__"))
    if name.endswith("_") and in_place:
        name = name[:-1]
        function = getattr(Tensor, name, None)
    rule = RULE_OF.get(name)
    boxes_beside = any(isinstance(each, Box) for each in (*arguments[1:], *options.values()))
    if rule is None or (boxes_beside and rule not in (_sum, _scaled)):
        raise UnboundedError(name)
    result = rule(function, *arguments, **options)
    if not in_place or result is (first := arguments[0]):
        return result
    if not isinstance(first, Box) or first.is_shared:
        raise UnboundedError(f"{name} in place, on a tensor that shares its memory")
    first.centre, first.radius, first.origin, first.link = result.centre, result.radius, None, result.link
    return first
