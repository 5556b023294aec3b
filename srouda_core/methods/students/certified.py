"""Certified training: the student learns the teacher's labels for the worst logits that interval bounds allow."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...attacks.bounds import logit_bounds
from ...data.augment import weakened
from ...data.shards import Batch
from ...hardware import chunk_size
from ...models.intervals import Box
from ..base import Batches, Setup, Step
from .uda_at import UDAAT

NARROW, WIDE = 0.05, 0.25  # between these budgets the margin and augmentation fade: a wide box is hard enough to fit
MOST_KEPT = 2_000_000  # class probabilities


class Certified(UDAAT):
    sampling = "nearest"  # blur would add grey pixels, and it is those that a large ε can push either way

    def __init__(self, setup: Setup) -> None:
        self.known_labels: Tensor | None = None
        chosen = setup.settings.self_train
        share = min(1, max(0, (WIDE - setup.settings.eps) / (WIDE - NARROW)))
        eased = {"eps_margin": share * chosen.eps_margin, "augment": weakened(chosen.augment, share)}
        settings = setup.settings.model_copy(update={"self_train": chosen.model_copy(update=eased)})
        super().__init__(replace(setup, settings=settings))
        target, device = setup.data.target, self.student.network.mean.device
        if len(target) * self.classes <= MOST_KEPT:  # the teacher never changes, and costs a third of a step
            chunks = torch.arange(len(target)).split(chunk_size(target.shards[0]))
            self.known_labels = torch.cat([self.pseudo_labels(target.batch(chunk, device)) for chunk in chunks])
        self.threat = self.adversary.threat
        # Refuses a backbone that has no bounds, before any training.
        logit_bounds(self.student, self.student.network.mean.new_zeros(1, *self.student.input_shape), self.threat)

    def pseudo_labels(self, target: Batch) -> Tensor:
        return super().pseudo_labels(target) if self.known_labels is None else self.known_labels[target.indices]

    def review(self, batches: Batches, step: Step) -> None:
        """There is no training attack to overfit."""

    def update(self, batches: Batches, step: Step) -> None:
        images, labels = self.examples(batches)
        share = (step.progress / max(self.settings.eps_warmup, 1e-6)).clamp(max=1) ** 2
        box: Any = Box.between(*self.threat.box(images, share))
        logits, (certainty, classes) = self.student.network(box), labels.max(1)
        worst = F.cross_entropy(-logits.lowest_margins(classes), classes, reduction="none")
        losses = {"bounds": (worst * certainty).mean()}
        if self.strangeness is not None:
            losses["strangers"] = (F.cross_entropy(logits.centre, labels, reduction="none") * (1 - certainty)).mean()
        step.descend("student", losses)
