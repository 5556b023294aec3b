"""Adversarial training on the source alone (Eq. 3)."""

from torch.nn import functional as F

from ..base import Batches, Step
from ..student import Student


class SourceAT(Student):
    reads = ("source",)
    starts_from_teacher = False

    def update(self, batches: Batches, step: Step) -> None:
        source = batches["source"]
        (attacked,) = self.outputs(self.adversary(self.view(source), source.true_labels, step))
        step.descend("student", {"adversarial": F.cross_entropy(attacked.logits, source.true_labels)})
