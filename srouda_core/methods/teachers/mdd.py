"""Margin disparity discrepancy (Zhang et al. 2019), in the bounded form that its authors train with."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...attacks.ascent import log_odds_against
from ...models.classifier import Outputs
from ..alignment import Alignment
from ..base import Losses, Setup
from ..losses import reverse_gradient, warm_up

MARGIN = 4  # γ in Eq. 6
ETA = 0.1  # η in Eq. 7


class Disparity(nn.Module):
    """A second head that agrees with the first on the source and disagrees on the target; the features resist."""

    def __init__(self, width: int, classes: int, weight: float = 1) -> None:
        super().__init__()
        hidden = min(max(width, 256), 1024)
        self.rival = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, classes))
        self.weight = ETA * weight

    def forward(self, source: Outputs, target: Outputs, progress: Tensor) -> Tensor:
        features = reverse_gradient(torch.cat([source.features, target.features]), self.weight * warm_up(progress, 5))
        on_source, on_target = self.rival(features).split([len(source.logits), len(target.logits)])
        agree = F.cross_entropy(on_source, source.logits.argmax(1))
        # −log(1 − p) as a softplus, which stays finite where p rounds to 1.
        disagree = F.softplus(-log_odds_against(on_target, target.logits.argmax(1))).mean()
        return MARGIN * agree + disagree


class MDD(Alignment):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.disparity = Disparity(self.width, self.classes, self.settings.alignment)

    def discrepancy(self, source: Outputs, target: Outputs, progress: Tensor) -> Losses:
        return {"disparity": self.disparity(source, target, progress)}
