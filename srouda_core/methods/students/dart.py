"""DART (2024): adversarial training on pseudo-labels, with adversarial target features aligned to the source's."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...models.classifier import Network, Outputs
from ..adversary import LiveAttack
from ..base import Batches, Setup, Step
from ..losses import DomainCritic, warm_up
from ..student import Student


class AlignedSelfTraining(Student):
    def attacked(self, images: Tensor, labels: Tensor, step: Step) -> Tensor:
        return self.adversary(images, labels, step)  # type: ignore[no-any-return]

    def passes(self, batches: Batches, step: Step) -> tuple[Outputs, Outputs, Tensor, Tensor]:
        """The outputs on the source and on the attacked target, and the cross-entropy of each."""
        labels = self.pseudo_labels(batches["target"])
        adversarial = self.attacked(self.view(batches["target"]), labels.argmax(1), step)
        source, attacked = self.outputs(self.view(batches["source"]), adversarial)
        source_loss = F.cross_entropy(source.logits, batches["source"].true_labels)
        return source, attacked, source_loss, F.cross_entropy(attacked.logits, labels)


class WithDomain(nn.Module):
    """The logits, and after them the discriminator's logit for the source."""

    def __init__(self, network: Network, critic: DomainCritic) -> None:
        super().__init__()
        self.network, self.discriminator = network, critic.discriminator

    def forward(self, images: Tensor) -> Tensor:
        features, logits = self.network.outputs(images)
        return torch.cat([logits, self.discriminator(features)], 1)


class DART(AlignedSelfTraining):
    defaults = {"lambda": 1}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.critic = DomainCritic(self.width).to(self.student.network.mean.device)
        self.attack = LiveAttack(self.student, setup.settings.precision, WithDomain(self.student.network, self.critic))

    def attack_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy, less the discriminator's loss, of which the target's images are half."""
        error = F.cross_entropy(outputs[:, :-1], labels, reduction="none")
        return self.options["lambda"] * error - F.softplus(outputs[:, -1]) / 2

    def attacked(self, images: Tensor, labels: Tensor, step: Step) -> Tensor:
        """Against the student's own clean answers, and away from the source."""
        own = self.adversary.attack.logits(images).argmax(1)
        return self.adversary(images, own, step, self.attack_loss, self.attack)  # type: ignore[no-any-return]

    def update(self, batches: Batches, step: Step) -> None:
        source, attacked, source_loss, target_loss = self.passes(batches, step)
        domain = self.critic(source.features, attacked.features, warm_up(step.progress))
        step.descend(
            "student", {"source": source_loss, "adversarial": self.options["lambda"] * target_loss, "domain": domain}
        )
