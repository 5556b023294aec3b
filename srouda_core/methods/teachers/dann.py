"""Features that a discriminator cannot assign to a domain (Ganin et al. 2016)."""

from torch import Tensor

from ...models.classifier import Outputs
from ..alignment import Alignment
from ..base import Losses, Setup
from ..losses import DomainCritic, warm_up


class DANN(Alignment):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.critic = DomainCritic(self.width)

    def discrepancy(self, source: Outputs, target: Outputs, progress: Tensor) -> Losses:
        return {"domain": self.critic(source.features, target.features, self.settings.alignment * warm_up(progress))}
