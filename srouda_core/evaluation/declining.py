"""How well a model declines strangers, and how well its confidence matches its accuracy."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..attacks.ensemble import BUDGETS
from ..attacks.threat import Threat
from ..data.shards import ImageSet
from .records import Calibration, OpenSet, Share, Strangers
from .statistics import calibration_bins, measured
from .trial import Trial


class Declining(nn.Module):
    """One more logit, which leads just where the model declines. Any attack then works on declining too."""

    def __init__(self, model: nn.Module, threshold: float) -> None:
        super().__init__()
        self.model, self.offset = model, math.log(max(threshold, 1e-30))

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        return torch.cat([logits, logits.logsumexp(1, keepdim=True) + self.offset], 1)


def share_of(outcomes: Tensor) -> Share:
    share, ci95 = measured(outcomes)
    return Share(share=share, ci95=ci95)


def calibration_of(trial: Trial) -> Calibration:
    bins = calibration_bins(trial.confidence, trial.correct)
    return Calibration(error=sum(abs(said - right) * n for said, right, n in bins) / len(trial.rows), bins=bins)


def _open_set(labelled: Tensor, declined: Tensor) -> OpenSet:
    first, second = share_of(labelled), share_of(declined)
    h_score = 2 * first.share * second.share / max(first.share + second.share, 1e-12)
    return OpenSet(labelled=first, declined=second, h_score=h_score)


def on_strangers(
    known: Trial, robust: Tensor, strangers: Tensor, threshold: float, threat: Threat, attacks: Iterable[str]
) -> tuple[Strangers, Tensor]:
    """Also which strangers are declined. `robust` marks the known images that keep their best class under attack."""
    images, attacker, count = known.images, known.attacker, len(known.rows)
    assert images.labels is not None
    extra = attacker.logits(known.pixels(known.rows[:1])).shape[1]
    relabelled = ImageSet(images.shards, images.labels.index_fill(0, strangers, extra), images.digests)
    model, indices = Declining(known.model, threshold).train(False), torch.cat([known.indices, strangers])
    trial = Trial(model, relabelled, indices, known.device, attacker.precision, attacker.step, known.progress)
    attacked = torch.cat([robust, torch.ones(len(strangers), dtype=torch.bool)])
    # PGD's loss is flat for a stranger: it sums over the classes, as the last logit does.
    for name in ["cw", *(name for name in attacks if name in BUDGETS)]:
        attacked = trial.robust(name, threat, attacked, shown=True)
    clean = _open_set(trial.correct[:count], trial.correct[count:])
    figures = Strangers(n=len(strangers), clean=clean, attacked=_open_set(attacked[:count], attacked[count:]))
    return figures, trial.correct[count:]
