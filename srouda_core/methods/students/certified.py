"""Certified training: the student learns the teacher's labels for the worst logits that interval bounds allow."""

from typing import Any

from torch.nn import functional as F

from ...attacks.bounds import logit_bounds
from ...models.intervals import Box
from ..base import Batches, Setup, Step
from .uda_at import UDAAT

MOST_KEPT = 2_000_000  # class probabilities


class Certified(UDAAT):
    sampling = "nearest"  # blur would add grey pixels, and it is those that a large ε can push either way

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        target = setup.data.target
        if len(target) * self.classes <= MOST_KEPT:  # the teacher would cost a third of a step
            self.known_labels = self.teachers_labels(target, len(target))
        self.threat = self.adversary.threat
        # Refuses a backbone that has no bounds, before any training.
        logit_bounds(self.student, self.student.network.mean.new_zeros(1, *self.student.input_shape), self.threat)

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
