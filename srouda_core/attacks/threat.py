"""The threat model: the one place that knows what a ball is."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..config.names import Norm

ROUNDING = 1e-6
TINY = 1e-30


@dataclass(frozen=True)
class Threat:
    """An attacker may move an image by `eps` in this norm, within [0, 1]."""

    eps: float
    norm: Norm = "linf"

    @property
    def symbol(self) -> str:
        return "L∞" if self.norm == "linf" else "L2"

    def at(self, eps: float) -> Self:
        return replace(self, eps=eps)

    def diameter(self, values: int) -> float:
        """From black to white, for an image of so many values."""
        return 1 if self.norm == "linf" else float(values**0.5)

    def pooled(self, before: int, after: int) -> Self:
        """The same threat to an image that was averaged down from one side to the other."""
        return self.at(self.eps * self.diameter(after**2) / self.diameter(before**2))

    def length(self, offsets: Tensor) -> Tensor:
        """Of each image, in a shape that multiplies it."""
        within = tuple(range(1, offsets.dim()))
        if self.norm == "linf":
            return offsets.abs().amax(within, keepdim=True)
        return offsets.square().sum(within, keepdim=True).sqrt()

    def random_offsets(self, images: Tensor) -> Tensor:
        if self.norm == "linf":
            return torch.empty_like(images).uniform_(-self.eps, self.eps)
        directions = torch.randn_like(images)
        lengths = self.length(directions)
        return directions * (self.eps * torch.rand_like(lengths) / lengths)

    def steepest(self, gradient: Tensor, images: Tensor) -> Tensor:
        """The step of length 1 from `images` that raises the loss most. A gradient that is NaN moves nothing."""
        if self.norm == "linf":
            return gradient.sign()
        gradient = gradient.nan_to_num(0, 0, 0) * torch.where(gradient > 0, images < 1, images > 0)
        gradient /= replace(self, norm="linf").length(gradient).clamp(min=TINY)  # or its square could underflow
        return gradient.div_(self.length(gradient).clamp(min=TINY))

    def project_(self, moved: Tensor, images: Tensor) -> Tensor:
        if self.norm == "linf":
            return moved.clamp_(images - self.eps, images + self.eps).clamp_(0, 1)
        offsets = moved.clamp_(0, 1) - images
        return moved.sub_(offsets * (1 - self.eps / self.length(offsets).clamp(min=TINY)).clamp(min=0)).clamp_(0, 1)

    def box(self, images: Tensor, share: Tensor | float = 1) -> tuple[Tensor, Tensor]:
        """The least and the most that each value can become, under this share of the budget."""
        return (images - share * self.eps).clamp(0, 1), (images + share * self.eps).clamp(0, 1)

    def allows(self, moved: Tensor, images: Tensor) -> bool:
        slack = ROUNDING * (1 + self.eps) * (1 if self.norm == "linf" else 10)
        return bool((self.length(moved - images) <= self.eps + slack).all() & ((moved >= 0) & (moved <= 1)).all())


def rounded_towards(images: Tensor, moved: Tensor) -> Tensor:
    """`moved` in the coarser type of `images`, with no value further from them than it was."""
    rounded = moved.to(images.dtype)
    outward = (rounded.to(moved.dtype) - images).abs() > (moved - images).abs()
    return torch.where(outward, rounded.nextafter(images), rounded)
