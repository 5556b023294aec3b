"""A domain discriminator that sees features and predictions together (Long et al. 2018)."""

import math

import torch
from torch import Tensor

from ...models.classifier import Outputs
from ..alignment import Alignment
from ..base import Losses, Setup
from ..losses import DomainCritic, warm_up

LARGEST_PRODUCT = 16_384
RANDOM_WIDTH = 1024


class CDAN(Alignment):
    feature_map: Tensor
    class_map: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.exact = self.width * self.classes <= LARGEST_PRODUCT
        self.critic = DomainCritic(self.width * self.classes if self.exact else RANDOM_WIDTH)
        self.register_buffer("feature_map", torch.randn(self.width, RANDOM_WIDTH))
        self.register_buffer("class_map", torch.randn(self.classes, RANDOM_WIDTH))

    def conditioned(self, outputs: Outputs) -> Tensor:
        """Features ⊗ probabilities, or a random projection with the same expected inner products."""
        probabilities = outputs.logits.detach().softmax(1)
        if self.exact:
            return (probabilities[:, :, None] * outputs.features[:, None]).flatten(1)
        return (outputs.features @ self.feature_map) * (probabilities @ self.class_map) / math.sqrt(RANDOM_WIDTH)

    def discrepancy(self, source: Outputs, target: Outputs, progress: Tensor) -> Losses:
        weight = self.settings.alignment * warm_up(progress)
        return {"domain": self.critic(self.conditioned(source), self.conditioned(target), weight)}
