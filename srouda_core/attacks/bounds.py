"""Proofs that no attack can change an answer."""

from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..hardware import chunk_size, full_precision
from ..models.classifier import computing_in, evaluating
from ..models.foreign import checked_batch, device_of
from ..models.intervals import Box, UnboundedError
from .named import check_labels, threat_of
from .threat import ROUNDING, Threat


def logit_bounds(model: nn.Module, images: Tensor, threat: Threat) -> Box:
    """In fp64, around all that the model gives in fp32 for any allowed image."""
    running = ["the model"]
    if images.device.type == "mps":  # which has no fp64
        model, images = deepcopy(model).cpu(), images.cpu()

    def enter(name: str, layer: nn.Module, *_: Any) -> None:
        running.append(f"{name or 'the model'} ({type(layer).__name__})")

    with ExitStack() as hooks, torch.no_grad(), evaluating(model), computing_in(model, torch.float32):
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_pre_hook(lambda *given, name=name: enter(name, *given)))
            hooks.enter_context(layer.register_forward_hook(lambda *_: running.__delitem__(-1)))
        # An attack's own rounding may carry it a little beyond ε.
        box = Box.between(*threat.at(threat.eps + ROUNDING).box(images.double()))
        try:
            with full_precision(images.device):
                logits = model(box)
        except (UnboundedError, TypeError, AttributeError, RuntimeError) as error:
            raise UserError(
                f"No bounds are known for the layer {running[-1]}: {str(error).splitlines()[0]}. Nothing is certified."
            ) from None
    if not isinstance(logits, Box) or logits.centre.dim() != 2:
        raise UserError("To be certified, a model must give one tensor of logits, a row an image.")
    if logits.centre.shape[1] == 1:  # of the second of two classes
        return Box(nn.functional.pad(logits.centre, (1, 0)), nn.functional.pad(logits.radius, (1, 0)))
    return logits


def _leads_all(logits: Box, labels: Tensor) -> Tensor:
    """Intervals settle most classes at once. The others get tighter bounds, the nearest first, until one fails."""
    leads = logits.lowest_margins(labels).nan_to_num(-torch.inf).scatter(1, labels[:, None], torch.inf)
    holds = torch.ones_like(labels, dtype=torch.bool)
    for least, rivals in zip(*(part.T for part in leads.sort(1)), strict=True):
        if not (holds & (least <= 0)).any():
            break
        holds &= (least > 0) | (logits.tight_margins(labels, rivals) > 0)
    return holds


def proven(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    outcomes = [labels.new_empty(0, dtype=torch.bool)]
    for start in range(0, len(images), size := chunk_size(images)):
        logits, own = logit_bounds(model, images[start : start + size], threat), labels[start : start + size]
        check_labels(own, logits.shape[1])
        outcomes.append(_leads_all(logits, own.to(logits.device)).to(own.device))
    return torch.cat(outcomes)


def certify(
    model: nn.Module, images: Any, labels: Any, eps: float | str | None = None, *, norm: str = "linf"
) -> Tensor:
    """For each image, whether the model provably gives its label to all images within `eps` of it and in [0, 1].

    False means not proven, and need not mean broken. A layer that cannot be bounded raises UserError, by its name.
    """
    images, labels = checked_batch(images, labels)
    device, threat = device_of(model, images), threat_of(eps, norm)
    if coarse := {each.dtype for each in model.parameters()} - {torch.float32, torch.float64}:
        raise UserError(f"The proof covers fp32 arithmetic, and the model has {coarse.pop()}. Certify model.float().")
    with torch.inference_mode(False):  # the linear bounds need autograd
        pixels, labels = images.to(device, copy=True), labels.to(device, copy=True)
        return proven(getattr(model, "_orig_mod", model), pixels, labels, threat).to(images.device)
