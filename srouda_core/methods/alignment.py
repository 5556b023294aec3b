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
# An even target: this share of the classes lies so near to an even share, and none so far from it, in logarithms.
EVEN_CLASSES, EVEN_WITHIN, UNEVEN_BEYOND, FEWEST_CLASSES = 0.7, 0.12, 0.5, 6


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
            self.target_labels = target_labels(source, known, target, self.classes, self.settings.neighbours)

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
        """Probabilities, after a bias for each class.

        A cluster between two classes can lock to the wrong one. Where nearly all classes prove to be equally common,
        that shows as one class a little short and one a little over, and the biases move the least certain images
        across. On any other target they stay zero.
        """
        probabilities = (logits + self.biases).softmax(1)
        self.class_shares.lerp_(step.average(probabilities.mean(0)), 1 - MEMORY)
        excess = (self.class_shares * self.classes).log()
        even = (excess.abs().quantile(EVEN_CLASSES) < EVEN_WITHIN) & (excess.abs().max() < UNEVEN_BEYOND)
        rate = self.settings.debias * (self.classes >= FEWEST_CLASSES) * even
        self.biases.mul_(MEMORY).sub_(rate * F.softshrink(excess.clamp(-1, 1), EVEN_WITHIN))
        return probabilities
