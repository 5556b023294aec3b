"""Certified training: the student learns the teacher's labels for the worst logits that interval bounds allow."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.nn import functional as F

from ...attacks.bounds import logit_bounds
from ...models.intervals import Box
from ..base import Batches, Setup, Step
from .uda_at import UDAAT


class Certified(UDAAT, replayable=True):
    defaults = {"clean": 0, "hard": 0}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.threat = self.adversary.threat
        # Refuses a backbone that has no bounds, before any training.
        logit_bounds(self.student, torch.zeros(1, *self.student.input_shape).to(self.student.network.mean), self.threat)

    def course(self, step: Step) -> Hashable:
        return None

    def review(self, batches: Batches, step: Step) -> None:
        """There is no training attack to overfit."""

    def update(self, batches: Batches, step: Step) -> None:
        images, labels = self.examples(batches)
        share = (step.progress / max(self.settings.eps_warmup, 1e-6)).clamp(max=1)
        box: Any = Box.between(*(images.lerp(end, share**2) for end in self.threat.at(self.threat.eps).box(images)))
        logits = self.student.network(box)
        certainty, classes = labels.max(1)
        worst = F.cross_entropy(-logits.lowest_margins(classes), classes, reduction="none")
        losses = {"bounds": (worst * certainty).mean()}
        if self.options["clean"]:
            losses["clean"] = self.options["clean"] * F.cross_entropy(logits.centre, labels)
        step.descend("student", losses)
