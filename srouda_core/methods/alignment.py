"""Pre-training of the teacher (Eq. 1): source cross-entropy, a discrepancy between domains, and RMA."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.classifier import Outputs, evaluating
from .base import Batches, Losses, Setup, Step, Stream
from .losses import confident_cross_entropy
from .neighbours import Propagation
from .teachers.erm import ERM
from .views import FeatureViews

# The teacher's own labels count only once the source has taught it something.
TRUST_FROM, TRUST_OVER = 0.15, 0.2
SPREADS = 8


class Alignment(ERM):
    """A subclass gives `discrepancy`, and any modules that it needs."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.streams["target"] = Stream(setup.data.target, self.settings.batch)
        self.classes, self.width = setup.model.network.head.linear.weight.shape
        self.propagation = None
        if isinstance(self.views, FeatureViews) and self.settings.neighbours:
            self.propagation = Propagation(self.views.target_features, self.settings.neighbours, self.classes)

    def discrepancy(self, source: Outputs, target: Outputs, progress: Tensor) -> Losses:
        raise NotImplementedError

    def review(self, batches: Batches, step: Step) -> None:
        if self.propagation is not None and step.index % max(1, self.settings.steps // SPREADS) == 0:
            with torch.no_grad(), evaluating(self.net):
                self.propagation.spread(self.net(self.propagation.features))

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
        if self.propagation is not None:
            labels = self.propagation.labels_of(target.indices).repeat(2, 1)
            losses["consistency"] = trust * F.cross_entropy(on_both.logits, labels)
        elif self.settings.consistency:
            guide = plain.logits.detach().softmax(1)
            losses["consistency"] = (
                trust * confident_cross_entropy(masked.logits, guide, self.settings.confidence).mean()
            )
        step.descend("teacher", losses)
