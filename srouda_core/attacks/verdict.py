"""The one place that decides whether an attack worked: bounds first, then the model itself, in fp32."""

import torch
from torch import Tensor

from ..errors import UserError
from ..hardware import chunk_size, full_precision
from .ascent import Logits
from .threat import Threat


def exact_logits(model: Logits, images: Tensor) -> Tensor:
    """Of a model in eval mode."""
    with torch.no_grad(), full_precision(images.device):
        logits = torch.cat([model(chunk.clone()) for chunk in images.split(chunk_size(images))])
    if logits.isnan().any():
        raise UserError("The model's logits are NaN, so no verdict is possible.")
    return logits


def verdict(logits: Logits, images: Tensor, adversarial: Tensor, threat: Threat) -> Tensor:
    """The classes that the model gives the adversarial images."""
    if not threat.allows(adversarial, images):
        raise RuntimeError("An attack left the ε-ball or [0, 1], so its result does not count.")
    return logits(adversarial).argmax(1)
