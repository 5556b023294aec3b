"""ARTUDA (Lo and Patel 2022): target predictions that an attack cannot move, with no pseudo-labels."""

from torch.nn import functional as F

from ...attacks.ascent import cross_entropy
from ..base import Batches, Setup, Step
from ..losses import DomainCritic, kl_divergence, warm_up
from ..student import Student


class ARTUDA(Student):
    defaults = {"kl": 1}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.critic = DomainCritic(self.width)

    def update(self, batches: Batches, step: Step) -> None:
        images = self.view(batches["target"])
        adversarial = self.adversary(images, self.adversary.attack.logits(images).softmax(1), step, cross_entropy)
        source, target, attacked = self.outputs(self.view(batches["source"]), images, adversarial)
        weight = warm_up(step.progress)
        losses = {
            "source": F.cross_entropy(source.logits, batches["source"].true_labels),
            "adversarial": self.options["kl"] * kl_divergence(target.logits.detach(), attacked.logits),
            "domain": self.critic(source.features, target.features, weight),
            "adversarial_domain": self.critic(source.features, attacked.features, weight),
        }
        step.descend("student", losses)
