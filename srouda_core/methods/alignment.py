"""Pre-training of the teacher (Eq. 1): source cross-entropy, a discrepancy between domains, and RMA."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.classifier import Outputs
from .base import Batches, Losses, Setup, Step, Stream
from .losses import confident_cross_entropy
from .neighbours import labels_of, target_labels
from .teachers.erm import ERM
from .views import FeatureViews

# The teacher's own labels count only once the source has taught it something.
TRUST_FROM, TRUST_OVER = 0.15, 0.2
MEMORY = 0.98  # of the classes' shares and biases, from one step to the next
NUDGE = 0.7  # logits
EVEN, TOLERATED, UNEVEN = 0.07, 0.1, 1.3  # logarithms of a class's share over an even share
FEWEST_CLASSES = 8  # for half of them to be even by more than chance


class Alignment(ERM):
    """A subclass gives `discrepancy`, and any modules that it needs."""

    class_shares: Tensor  # a running mean of the teacher's predictions on the target
    biases: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.streams["target"] = Stream(setup.data.target, self.settings.batch)
        self.classes, self.width = setup.model.network.head.linear.weight.shape
        self.register_buffer("class_shares", torch.full((self.classes,), 1 / self.classes))
        self.register_buffer("biases", torch.zeros(self.classes))
        self.target_labels = None
        if isinstance(self.views, FeatureViews) and self.settings.neighbours:
            source, target, known = self.views.source_features, self.views.target_features, setup.data.source.labels
            assert known is not None
            self.target_labels = target_labels(
                source, known, target, self.classes, self.settings.neighbours, setup.data.source.emphasis
            )

    def discrepancy(self, source: Outputs, target: Outputs, progress: Tensor) -> Losses:
        raise NotImplementedError

    def update(self, batches: Batches, step: Step) -> None:
        source, target = batches["source"], batches["target"]
        inputs = [self.views.source(source), self.views.target(target), self.views.masked(target)]
        size = len(source.indices)
        on_source, on_both = self.net.outputs(torch.cat(inputs)).split([size, 2 * size])
        plain, masked = on_both.split([size, size])

        losses = {"source": F.cross_entropy(on_source.logits, source.true_labels)}
        # Without a consistency loss, masked images act as the paper has them: as more target data.
        losses |= self.discrepancy(on_source, plain if self.settings.consistency else on_both, step.progress)
        trust = self.settings.consistency * ((step.progress - TRUST_FROM) / TRUST_OVER).clamp(0, 1)
        if self.target_labels is not None:
            labels = labels_of(self.target_labels, target.indices).repeat(2, 1)
            losses["consistency"] = trust * F.cross_entropy(on_both.logits, labels)
        elif self.settings.consistency:
            guide = self._own_labels(plain.logits.detach(), step)
            losses["consistency"] = (
                trust * confident_cross_entropy(masked.logits, guide, self.settings.confidence).mean()
            )
        step.descend("teacher", losses)

    def _own_labels(self, logits: Tensor, step: Step) -> Tensor:
        """Probabilities, after a bias for each class, against a cluster that locks to the wrong one.

        A small bias always favours the classes that the teacher gives seldom, and moves only unsure images. A larger
        one builds up only where half of the classes prove equally common, while one is short and another is over.
        """
        nudge = (self.class_shares * self.classes).log().clamp(-NUDGE, NUDGE) * bool(self.settings.debias)
        probabilities = (logits + self.biases - nudge).softmax(1)
        self.class_shares.lerp_(step.average(probabilities.mean(0)), 1 - MEMORY)
        excess = (self.class_shares * self.classes).log()
        even = (excess.abs().quantile(0.5) < EVEN) & (excess.abs().max() < UNEVEN) & (self.classes >= FEWEST_CLASSES)
        misplaced = even & (excess.max() > TOLERATED) & (excess.min() < -TOLERATED)
        self.biases.mul_(MEMORY).sub_(
            self.settings.debias * misplaced * F.softshrink(excess.clamp(-0.5, 0.5), TOLERATED)
        )
        return probabilities
