"""Naive self-training (Eq. 8): adversarial training on the target, with a fixed teacher's labels."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...attacks.ascent import log_odds_against
from ...data.appearance import APPEARANCES, with_tones_of
from ...data.shards import Batch
from ..base import Batches, Losses, Setup, Step, class_weighted
from ..losses import one_hot
from ..neighbours import labels_of
from ..student import Student
from ..views import FeatureViews

CENSUS = 4096  # target images by which the classes' shares are judged; their order is random
SELDOM = 0.5  # of an even share
MOST_BORROWED = 0.5
PASSES_TO_MEMORISE = 25  # over the target; a shorter run gains more from the target's own images
LOWEST_OFFSET = -4
UNSURE = 0.9  # the share of a stranger's label that is spread evenly
MOSTLY = 0.75  # the strangeness from which an image is attacked as a stranger


def _towards_error(logits: Tensor, labels: Tensor) -> Tensor:
    """An image with a label is pushed away from it, and a stranger towards any."""
    certainty, classes = labels.max(1)
    is_stranger = certainty < 1 - MOSTLY * UNSURE * (1 - 1 / labels.shape[1])
    return torch.where(is_stranger, logits.log_softmax(1).amax(1), log_odds_against(logits, classes))


class UDAAT(Student):
    reads: ClassVar[tuple[str, ...]] = ("target",)
    learns_strangers = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.offsets: Tensor | None = None
        self.known_labels: Tensor | None = None  # of a teacher that never changes
        self.strangeness = setup.strangeness
        if self.settings.borrow or self.settings.rehearse:
            self._borrow(setup)
        looks = setup.settings.pretrain.augment.model_dump(include={*APPEARANCES})
        self.like_target = self.settings.augment.model_copy(update=looks)
        self.projection = None
        if isinstance(self.views, FeatureViews) and self.settings.distil:
            self.centre = self.views.target_features.mean(0).float()
            self.projection = nn.Linear(self.width, len(self.centre))

    def pseudo_labels(self, target: Batch) -> Tensor:
        """Nearly even for a stranger. What is left keeps the nearest class first, in case it is no stranger."""
        labels = super().pseudo_labels(target) if self.known_labels is None else self.known_labels[target.indices]
        if self.strangeness is None:
            return labels
        return labels + UNSURE * labels_of(self.strangeness[:, None], target.indices) * (1 / self.classes - labels)

    def _borrow(self, setup: Setup) -> None:
        """Source images fill part of each batch: more for a small target, which is soon learnt by heart, and for
        classes that the target seldom shows, which would be forgotten."""
        settings, target = self.settings, setup.data.target
        shown, device = self.teachers_labels(target, CENSUS), self.student.network.mean.device
        if self.strangeness is not None:
            shown = shown * (1 - self.strangeness[: len(shown), None])
        shown = F.normalize(shown.sum(0), p=1, dim=0).cpu()
        lacking = (1 / self.classes - shown / SELDOM).clamp(min=0) * bool(settings.rehearse)
        if lacking.any():
            # Logit adjustment (Menon et al. 2021), or the student would learn that the target's look rules them out.
            self.offsets = (1 - self.classes * lacking).clamp(min=0).log().clamp(min=LOWEST_OFFSET).to(device)
        memorises = settings.steps * settings.batch >= PASSES_TO_MEMORISE * len(target)
        few = memorises * (settings.borrow or 0) * (1 - len(target) / min(settings.usual_images))
        evenly = max(settings.rehearse, few - float(lacking.sum()))
        if count := int(settings.batch * min(evenly + float(lacking.sum()), MOST_BORROWED)):
            self.streams["target"] = self.streams["target"]._replace(batch=settings.batch - count)
            self.streams["borrowed"] = class_weighted(setup.data.source, count, lacking + evenly / self.classes)

    def examples(self, batches: Batches) -> tuple[Tensor, Tensor]:
        """Augmented target images and then the borrowed ones, with their class probabilities."""
        target, borrowed = batches["target"], batches.get("borrowed")
        images, labels = self.view(target), self.pseudo_labels(target)
        if borrowed is not None:
            restyled = self.view(borrowed, self.like_target)
            if self.offsets is not None and self.projection is not None:  # pretrained students get no other restyling
                restyled[::2] = with_tones_of(images, restyled[::2])
            images = torch.cat([images, restyled])
            labels = torch.cat(
                [labels, one_hot(borrowed.true_labels, labels.new_empty(len(borrowed.indices), self.classes))]
            )
        return images, labels

    def adversarial_losses(self, batches: Batches, step: Step) -> tuple[Tensor, Losses]:
        """The attacked target images; Eq. 10 and 11, and the pull towards a frozen teacher's features."""
        target, borrowed = batches["target"], batches.get("borrowed")
        images, labels = self.examples(batches)
        if self.strangeness is None:
            adversarial = self.adversary(images, labels.argmax(1), step)
        else:
            adversarial = self.adversary(images, labels, step, _towards_error)
        (outputs,) = self.outputs(adversarial)
        logits = outputs.logits
        if self.offsets is not None:
            is_known = logits.new_ones(len(target.indices), 1)
            if self.strangeness is not None:  # or a class that the target lacks would take them all
                is_known -= labels_of(self.strangeness[:, None], target.indices)
            logits = logits + self.offsets * F.pad(is_known, (0, 0, 0, len(logits) - len(is_known)))
        losses = {"adversarial": F.cross_entropy(logits, labels)}
        if self.projection is not None:
            features = torch.cat([self.views.target(target), *([self.views.source(borrowed)] if borrowed else [])])
            similarity = F.cosine_similarity(self.projection(outputs.features), features - self.centre)
            losses["distillation"] = self.settings.distil * (1 - similarity.mean())
        return adversarial[: len(target.indices)], losses

    def update(self, batches: Batches, step: Step) -> None:
        step.descend("student", self.adversarial_losses(batches, step)[1])
