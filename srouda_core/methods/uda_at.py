"""Naive self-training (Eq. 8): adversarial training on the target, with a fixed teacher's labels."""

from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from ..data.shards import Batch
from .base import Batches, Losses, Setup, Step
from .student import Student
from .views import FeatureViews


class UDAAT(Student, replayable=True):
    reads: ClassVar[tuple[str, ...]] = ("target",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.projection = None
        if isinstance(self.views, FeatureViews) and self.settings.distil:
            self.centre = self.views.target_features.mean(0).float()
            self.projection = nn.Linear(self.width, len(self.centre))

    def adversarial_losses(self, target: Batch, step: Step) -> tuple[Tensor, Losses]:
        """Eq. 10 and 11, and the pull towards a frozen teacher's features."""
        labels = self.pseudo_labels(target)
        adversarial = self.adversary(self.view(target), labels.argmax(1), step)
        (outputs,) = self.outputs(adversarial)
        losses = {"adversarial": F.cross_entropy(outputs.logits, labels)}
        if self.projection is not None:
            likeness = F.cosine_similarity(self.projection(outputs.features), self.views.target(target) - self.centre)
            losses["distillation"] = self.settings.distil * (1 - likeness.mean())
        return adversarial, losses

    def update(self, batches: Batches, step: Step) -> None:
        step.descend("student", self.adversarial_losses(batches["target"], step)[1])
