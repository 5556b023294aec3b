"""Maximum mean discrepancy between the domains' features, over several kernels (Long et al. 2015)."""

import torch
from torch import Tensor

from ...models.classifier import Outputs
from ..alignment import Alignment
from ..base import Losses
from ..losses import gaussian_kernel, mean_discrepancy, warm_up

WIDTHS = tuple(2.0**power for power in range(-3, 2))


class DAN(Alignment):
    def discrepancy(self, source: Outputs, target: Outputs, progress: Tensor) -> Losses:
        kernel = gaussian_kernel(torch.cat([source.features, target.features]), WIDTHS)
        return {"mmd": self.settings.alignment * warm_up(progress) * mean_discrepancy(kernel, len(source.features))}
