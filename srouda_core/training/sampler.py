"""Which images a step sees. It follows from the seed and the step, so there is no state to resume."""

import torch
from torch import Tensor

from ..files import fingerprint
from . import group


def derived_seed(*parts: object) -> int:
    return int(fingerprint(*parts), 16) >> 1


class Sampler:
    """Walks through one shuffle after another. Each process takes its share of the same whole batch.

    With `weights`, a shuffle holds each image in proportion to its weight.
    """

    def __init__(self, images: int, batch: int, seed: int, weights: Tensor | None = None) -> None:
        self.images, self.seed = images, seed
        self._ends = None if weights is None else weights.double().cumsum(0) * (images / weights.double().sum())
        self.share = max(2, batch // group.size())
        self._epoch, self._order = -1, torch.empty(0)

    def indices(self, step: int) -> Tensor:
        position, missing, parts = (step * group.size() + group.rank()) * self.share, self.share, []
        while missing:
            epoch, start = divmod(position, self.images)
            if epoch != self._epoch:
                generator = torch.Generator().manual_seed(derived_seed(self.seed, epoch))
                self._epoch, self._order = epoch, torch.randperm(self.images, generator=generator)
                if self._ends is not None:
                    places = self._order + torch.rand((), dtype=torch.float64, generator=generator)[None]
                    self._order = torch.searchsorted(self._ends, places, right=True).clamp_(max=self.images - 1)
            parts.append(self._order[start : start + missing])
            position, missing = position + len(parts[-1]), missing - len(parts[-1])
        return torch.cat(parts)
