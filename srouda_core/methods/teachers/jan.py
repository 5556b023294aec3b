"""Maximum mean discrepancy between the joint distributions of features and predictions (Long et al. 2017)."""

import torch
from torch import Tensor

from ...models.classifier import Outputs
from ..alignment import Alignment
from ..base import Losses
from ..losses import gaussian_kernel, mean_discrepancy
from .dan import WIDTHS

SIGMA = 0.92  # of the kernel on the predictions


class JAN(Alignment):
    def discrepancy(self, source: Outputs, target: Outputs, progress: Tensor) -> Losses:
        features = gaussian_kernel(torch.cat([source.features, target.features]), WIDTHS)
        probabilities = torch.cat([source.logits, target.logits]).softmax(1)
        predictions = (-(probabilities[:, None] - probabilities).square().sum(2) / (2 * SIGMA**2)).exp()
        joint = mean_discrepancy(features * predictions, len(source.features))
        return {"joint_mmd": self.settings.alignment * joint}
