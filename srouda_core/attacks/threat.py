"""The threat model: the one place that knows what a ball is."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

ROUNDING = 1e-6


@dataclass(frozen=True)
class Threat:
    """An attacker may move an image by `eps` in this norm, within [0, 1]."""

    eps: float
    norm: Literal["linf"] = "linf"

    @property
    def symbol(self) -> str:
        return "L∞"

    def at(self, eps: float) -> Self:
        return replace(self, eps=eps)

    def random_offsets(self, images: Tensor) -> Tensor:
        return torch.empty_like(images).uniform_(-1, 1).mul_(self.eps)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that raises the loss most."""
        return gradient.sign()

    def project_(self, moved: Tensor, images: Tensor) -> Tensor:
        return moved.clamp_(images - self.eps, images + self.eps).clamp_(0, 1)

    def allows(self, moved: Tensor, images: Tensor) -> bool:
        return bool((((moved - images).abs() <= self.eps + ROUNDING) & (moved >= 0) & (moved <= 1)).all())
