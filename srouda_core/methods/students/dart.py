"""DART (2024): adversarial training on pseudo-labels, with adversarial target features aligned to the source's."""

from torch import Tensor
from torch.nn import functional as F

from ...models.classifier import Outputs
from ..base import Batches, Setup, Step
from ..losses import DomainCritic, warm_up
from ..student import Student


class AlignedSelfTraining(Student):
    def passes(self, batches: Batches, step: Step) -> tuple[Outputs, Outputs, Tensor, Tensor]:
        """The outputs on the source and on the attacked target, and the cross-entropy of each."""
        labels = self.pseudo_labels(batches["target"])
        adversarial = self.adversary(self.view(batches["target"]), labels.argmax(1), step)
        source, attacked = self.outputs(self.view(batches["source"]), adversarial)
        source_loss = F.cross_entropy(source.logits, batches["source"].true_labels)
        return source, attacked, source_loss, F.cross_entropy(attacked.logits, labels)


class DART(AlignedSelfTraining, replayable=True):
    defaults = {"lambda": 1}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.critic = DomainCritic(self.width)

    def update(self, batches: Batches, step: Step) -> None:
        source, attacked, source_loss, target_loss = self.passes(batches, step)
        domain = self.critic(source.features, attacked.features, warm_up(step.progress))
        step.descend(
            "student", {"source": source_loss, "adversarial": self.options["lambda"] * target_loss, "domain": domain}
        )
