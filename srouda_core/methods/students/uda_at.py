"""Naive self-training (Eq. 8): adversarial training on the target, with a fixed teacher's labels."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..base import Batches, Losses, Setup, Step, Stream
from ..losses import one_hot
from ..student import Student
from ..views import FeatureViews


class UDAAT(Student):
    reads: ClassVar[tuple[str, ...]] = ("target",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if borrowed := self.settings.borrowed(len(setup.data.target)):
            self.streams["target"] = Stream(setup.data.target, self.settings.batch - borrowed)
            self.streams["borrowed"] = Stream(setup.data.source, borrowed)
        self.projection = None
        if isinstance(self.views, FeatureViews) and self.settings.distil:
            self.centre = self.views.target_features.mean(0).float()
            self.projection = nn.Linear(self.width, len(self.centre))

    def adversarial_losses(self, batches: Batches, step: Step) -> tuple[Tensor, Losses]:
        """The attacked target images; Eq. 10 and 11, and the pull towards a frozen teacher's features."""
        target, borrowed = batches["target"], batches.get("borrowed")
        images, labels = self.view(target), self.pseudo_labels(target)
        if borrowed is not None:
            images = torch.cat([images, self.view(borrowed)])
            labels = torch.cat(
                [labels, one_hot(borrowed.true_labels, labels.new_empty(len(borrowed.indices), self.classes))]
            )
        adversarial = self.adversary(images, labels.argmax(1), step)
        (outputs,) = self.outputs(adversarial)
        losses = {"adversarial": F.cross_entropy(outputs.logits, labels)}
        if self.projection is not None:
            features = torch.cat([self.views.target(target), *([self.views.source(borrowed)] if borrowed else [])])
            similarity = F.cosine_similarity(self.projection(outputs.features), features - self.centre)
            losses["distillation"] = self.settings.distil * (1 - similarity.mean())
        return adversarial[: len(target.indices)], losses

    def update(self, batches: Batches, step: Step) -> None:
        step.descend("student", self.adversarial_losses(batches, step)[1])
