"""One model on some test images: what it answers clean, and under any attack."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from ..attacks.named import Attacker
from ..attacks.threat import Threat
from ..attacks.verdict import verdict
from ..data.shards import ImageSet
from ..data.table import UNLABELLED
from ..errors import UserError
from ..hardware import chunk_size
from ..progress import LOGGED, Progress

CHUNKS_AT_ONCE = 4


def seeded_sample(images: ImageSet, limit: int | None, seed: int) -> Tensor:
    """Indices in random order, so that the first few of them are a fair sample too."""
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    return (order if images.labels is None else order[images.labels[order] != UNLABELLED])[:limit]


def of_known_classes(images: ImageSet, indices: Tensor) -> Tensor:
    known = indices if images.labels is None else indices[images.labels[indices] >= 0]
    if not len(known):
        raise UserError("No image of the model's classes is left to test. Raise the limit, or name other images.")
    return known


class Trial:
    """The model is in eval mode. Without labels, an answer counts as right when it is the model's clean one."""

    def __init__(
        self,
        model: nn.Module,
        images: ImageSet,
        indices: Tensor,
        device: torch.device,
        precision: str = "auto",
        step: float = 0.25,
        progress: Progress = LOGGED,
        exact: bool = True,
    ) -> None:
        self.model, self.images, self.indices, self.device = model, images, indices, device
        self.attacker, self.progress = Attacker(model, precision, step, exact), progress
        self.labelled = images.labels is not None
        self.rows = torch.arange(len(indices))

    def pixels(self, rows: Tensor) -> Tensor:
        return self.images.batch(self.indices[rows], self.device).images

    def chunks(self, rows: Tensor, name: str | None = None) -> Iterator[Tensor]:
        size = CHUNKS_AT_ONCE * chunk_size(self.images.batch(torch.zeros(1).long(), self.device).images)
        with (self.progress if name else LOGGED).task(name or "", len(rows)) as advance:
            for chunk in rows.split(size) if len(rows) else ():
                yield chunk
                advance(len(chunk))

    @cached_property
    def _answers(self) -> tuple[Tensor, Tensor]:
        best = [self.attacker.logits(self.pixels(rows)).softmax(1).max(1) for rows in self.chunks(self.rows)]
        return torch.cat([part.values for part in best]).cpu(), torch.cat([part.indices for part in best]).cpu()

    @property
    def confidence(self) -> Tensor:
        return self._answers[0]

    @property
    def predictions(self) -> Tensor:
        return self._answers[1]

    @cached_property
    def labels(self) -> Tensor:
        return self.predictions if self.images.labels is None else self.images.labels[self.indices]

    @property
    def correct(self) -> Tensor:
        return self.predictions == self.labels

    def attacked(self, name: str, rows: Tensor, threat: Threat, restarts: int = 1, stop_early: bool = True) -> Tensor:
        labels = self.labels[rows].to(self.device)
        return self.attacker(name, self.pixels(rows), labels, threat, restarts, stop_early)

    def judge(self, rows: Tensor, adversarial: Tensor, threat: Threat) -> Tensor:
        return verdict(self.attacker.logits, self.pixels(rows), adversarial, threat).cpu()

    def robust(self, name: str, threat: Threat, among: Tensor, shown: bool = False) -> Tensor:
        """Which of the images that `among` marks are right both clean and under the attack."""
        robust = among & self.correct[: len(among)]
        for rows in self.chunks(robust.nonzero().flatten(), name if shown else None):
            robust[rows] = self.judge(rows, self.attacked(name, rows, threat), threat) == self.labels[rows]
        return robust
