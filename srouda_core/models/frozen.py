"""A fast stand-in for a model in eval mode, for passes that need no weight gradients."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from ..hardware import autocast, channels_last
from .classifier import computing_in, evaluating

DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Identity)
# With this few input channels a strided convolution's own backward pass fills a fraction of each vector.
FEW_CHANNELS = 4


class _StridedStem(torch.autograd.Function):
    """A strided convolution whose input gradient is one unstrided convolution, with a channel for each phase."""

    @staticmethod
    def forward(context: Any, images: Tensor, layer: "Folded") -> Tensor:
        context.layer, context.size = layer, images.shape[2:]
        return layer.convolve(images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        stride, (top, left), (height, width) = context.layer.layer.stride[0], context.layer.layer.padding, context.size
        phases = context.layer.phases
        spread = F.pixel_shuffle(F.conv2d(gradient, phases, padding=phases.shape[-1] - 1), stride)
        return F.pad(spread, (-left, width + left - spread.shape[3], -top, height + top - spread.shape[2])), None


class Folded(nn.Module):
    """A convolution or linear layer with the batch norm behind it folded in, at a fixed precision."""

    def __init__(self, layer: Any, norm: Any, precision: torch.dtype) -> None:
        super().__init__()
        self.originals, self.precision = (layer, norm), precision  # a tuple, so that they are not submodules
        self.is_stem = (
            isinstance(layer, nn.Conv2d)
            and layer.in_channels <= FEW_CHANNELS
            and layer.stride[0] == layer.stride[1] > 1
            and layer.kernel_size[0] == layer.kernel_size[1]
            and (layer.groups, layer.dilation) == (1, (1, 1))
            and not layer.weight.is_cuda
        )
        self.refresh()

    @property
    def layer(self) -> Any:
        return self.originals[0]

    @torch.no_grad()
    def refresh(self) -> None:
        layer, norm = self.originals
        weight, bias = layer.weight, layer.bias
        if norm is not None:
            scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
            weight = weight * scale.view(-1, *[1] * (weight.dim() - 1))
            bias = ((0 if bias is None else bias) - norm.running_mean) * scale + (norm.bias if norm.affine else 0)
        self.weight = channels_last(weight.detach().to(self.precision))
        self.bias = None if bias is None else bias.detach().to(self.precision)
        if self.is_stem:
            spare = -layer.kernel_size[0] % layer.stride[0]
            by_phase = F.pixel_unshuffle(F.pad(self.weight, (0, spare, 0, spare)), layer.stride[0])
            self.phases = channels_last(by_phase.transpose(0, 1).flip(2, 3))

    def convolve(self, images: Tensor) -> Tensor:
        layer = self.layer
        return F.conv2d(images, self.weight, self.bias, layer.stride, layer.padding, layer.dilation, layer.groups)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            inputs = inputs.to(self.precision)
            if isinstance(self.layer, nn.Linear):
                return F.linear(inputs, self.weight, self.bias)
            inputs = channels_last(inputs)
            return _StridedStem.apply(inputs, self) if self.is_stem else self.convolve(inputs)


def _foldable(module: nn.Module | None) -> bool:
    if type(module) is nn.Conv2d:
        return module.padding_mode == "zeros" and not isinstance(module.padding, str)
    return type(module) is nn.Linear


def _fold(model: nn.Module, precision: torch.dtype) -> fx.GraphModule:
    traced = fx.symbolic_trace(nn.Sequential(model))  # tracing writes constants to the root, so give it its own
    modules = dict(traced.named_modules())

    def module_of(node: fx.Node) -> Any:
        return modules[str(node.target)] if node.op == "call_module" else None

    def bypass(node: fx.Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        traced.graph.erase_node(node)

    for node in list(traced.graph.nodes):
        if type(module_of(node)) in DROPOUTS:
            bypass(node)
    layers = [node for node in traced.graph.nodes if _foldable(module_of(node))]
    for number, node in enumerate(layers):
        layer, norm = module_of(node), None
        follower = next(iter(node.users)) if len(node.users) == 1 else None
        if follower and type(module_of(follower)) is (nn.BatchNorm1d if type(layer) is nn.Linear else nn.BatchNorm2d):
            norm = module_of(follower) if module_of(follower).track_running_stats else None
        if follower and norm is not None:
            bypass(follower)
        node.target = f"folded{number}"
        # Logits keep fp32: in bf16, close classes would tie.
        modules[node.target] = Folded(layer, norm, torch.float32 if node is layers[-1] else precision)
        traced.add_module(node.target, modules[node.target])
    traced.recompile()
    return traced


class Frozen:
    """Gives `model`'s eval-mode logits, in fp32, and never changes it. Call it inside `evaluating(model)`.

    Where the model can be traced, batch norm is folded, dropout is gone and the weights are cast once.
    A stand-in that fails on the `probe` images, or disagrees with the model, gives way to a plainer one.
    """

    def __init__(self, model: nn.Module, precision: torch.dtype, probe: Tensor) -> None:
        self.precision = precision
        with evaluating(model), computing_in(model, torch.float32), torch.no_grad():
            expected = model(probe.clone())
            for build in (lambda: _fold(model, precision), lambda: model):
                try:
                    self.module: nn.Module = build()
                    tolerance = 1e-3 if precision == torch.float32 else 0.1
                    if (self(probe.clone()) - expected).square().mean().sqrt() <= tolerance * expected.std() + 1e-5:
                        break
                except Exception:  # tracing and channels-last fail on other people's models in many ways
                    continue
            else:
                self.module, self.precision = model, torch.float32
        self._layers = [layer for layer in self.module.children() if isinstance(layer, Folded)]

    def refresh(self) -> None:
        """Takes up the model's present weights."""
        for layer in self._layers:
            layer.refresh()

    def __call__(self, images: Tensor) -> Tensor:
        with autocast(images.device, self.precision):
            logits: Tensor = self.module(images)
        return logits if logits.dtype == torch.float64 else logits.float()
