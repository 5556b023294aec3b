"""Other people's models and tensors, brought to our terms: fp32 pixels in, one logit a class out."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import UserError
from .classifier import Classifier

SMALLEST_PROBABILITY = 1e-37


def checked_images(images: Any) -> Tensor:
    try:
        pixels = (images if isinstance(images, Tensor) else torch.tensor(images.copy())).detach()
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"images must be one tensor or NumPy array, N×C×H×W ({error}).") from None
    if not pixels.is_floating_point() or (len(pixels) and not 0 <= pixels.min() <= pixels.max() <= 1):
        raise UserError("images must be floats in [0, 1]. Divide by 255, and normalise inside the model.")
    return pixels


def checked_batch(images: Any, labels: Any) -> tuple[Tensor, Tensor]:
    pixels, wrong = checked_images(images), f"labels must be one class index for each of the {len(images)} images."
    try:
        indices = (
            labels if isinstance(labels, Tensor) else torch.tensor(labels.copy() if hasattr(labels, "copy") else labels)
        )
    except RuntimeError, TypeError, ValueError:
        raise UserError(wrong) from None
    if indices.shape != pixels.shape[:1] or (len(indices) and indices.is_floating_point()):
        raise UserError(wrong)
    if len(indices) and indices.long().min() < 0:
        raise UserError(f"labels count from 0, and one is {int(indices.min())}.")
    return pixels, indices.long()


def device_of(model: nn.Module, images: Tensor) -> torch.device:
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return next(chain(model.parameters(), model.buffers()), images).device


def _place_of_logits(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        named = [key for key in ("logits", "out", "output", "scores") if key in outputs]
        if named or len(outputs) == 1:
            return next(iter(named or outputs))
    elif isinstance(outputs, tuple | list) and outputs:
        fields = getattr(outputs, "_fields", ())
        return fields.index("logits") if "logits" in fields else 0
    elif isinstance(outputs, Tensor) or hasattr(outputs, "logits"):
        return None
    raise UserError(f"The model gives a {type(outputs).__name__} without `logits`. Wrap it so that it returns them.")


class Adapter(nn.Module):
    """What it must do is found once, on a few images, so that `forward` stays traceable."""

    def __init__(self, model: nn.Module, probe: Tensor) -> None:
        super().__init__()
        self.model = getattr(model, "_orig_mod", model)  # each new batch size would compile it again
        self.dtype = next((each.dtype for each in self.model.parameters() if each.is_floating_point()), probe.dtype)
        try:
            with torch.no_grad():
                outputs = self.model(probe.to(self.dtype, copy=True))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(f"The model fails on images of {'×'.join(map(str, probe.shape))}: {error}") from error
        self.place, self.in_attribute = _place_of_logits(outputs), not isinstance(outputs, Tensor)
        scores = self._picked(outputs)
        if not isinstance(scores, Tensor) or scores.numel() != len(probe) * max(scores.shape[1:], default=1):
            raise UserError("The model must give a row of logits for each image.")
        if not scores.is_floating_point():
            raise UserError("The model gives classes, not logits. Take the argmax out of it.")
        self.is_flat = scores.dim() == 2
        scores = scores.reshape(len(probe), -1).float()
        self.is_single = scores.shape[1] == 1
        self.classes = max(2, scores.shape[1])
        try:
            with torch.enable_grad():
                origin = self._picked(self.model(probe.detach().requires_grad_().to(self.dtype, copy=True))).grad_fn
            self.detaches = False
        except RuntimeError:  # as when it goes through NumPy; it then has no gradient, which the checks report
            self.detaches, origin = True, None
        while origin and origin.name().startswith(("View", "Squeeze", "Reshape", "Select", "UnsafeView")):
            origin = origin.next_functions[0][0]
        self.is_sigmoid = self.is_single and bool(origin) and origin.name().startswith("Sigmoid")
        sums_to_one = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.01).all())
        self.is_softmax = sums_to_one and not self.is_single

    def _picked(self, outputs: Any) -> Any:
        return outputs[self.place] if self.place is not None else outputs.logits if self.in_attribute else outputs

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self._picked(self.model((images.detach() if self.detaches else images).to(self.dtype)))
        scores = scores if self.is_flat else scores.reshape(images.shape[0], -1)
        scores = scores if self.dtype == torch.float64 else scores.float()
        if self.is_single:
            return F.pad(scores - 0.5 if self.is_sigmoid else scores, (1, 0))
        return scores.clamp(min=SMALLEST_PROBABILITY).log() if self.is_softmax else scores


def in_our_terms(model: nn.Module, probe: Tensor) -> tuple[nn.Module, int]:
    """The model, which is in eval mode, and the number of its classes."""
    if (
        isinstance(model, Classifier)
        and probe.shape[1:] == model.input_shape
        and model.network.mean.dtype == probe.dtype
    ):
        return model, len(model.classes)
    adapter = Adapter(model, probe).eval()
    return adapter, adapter.classes
