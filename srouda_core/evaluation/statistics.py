"""Intervals and the paired test."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, mean, stdev

from torch import Tensor

Z = NormalDist().inv_cdf(0.975)
BINS = 15


def wilson(successes: float, trials: int) -> list[float]:
    """The 95% score interval of a share."""
    share, pull = successes / trials, Z * Z / trials
    centre = (share + pull / 2) / (1 + pull)
    half = Z * sqrt(share * (1 - share) / trials + pull / trials / 4) / (1 + pull)
    return [max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))]


def measured(outcomes: Tensor) -> tuple[float, list[float]]:
    return int(outcomes.sum()) / len(outcomes), wilson(int(outcomes.sum()), len(outcomes))


def calibration_bins(confidence: Tensor, correct: Tensor) -> list[tuple[float, float, int]]:
    """Mean confidence, accuracy and size, for each bin of equal width that holds an image (Guo et al. 2017)."""
    places = (confidence * BINS).ceil().clamp(1, BINS)
    members = (places == place for place in places.unique())
    return [(float(confidence[own].mean()), float(correct[own].float().mean()), int(own.sum())) for own in members]


def paired_p_value(first: Tensor, second: Tensor) -> float:
    """The exact sign test over images, two-sided. For one seed's right-or-wrong outcomes it is McNemar's."""
    from scipy.special import bdtr

    wins, losses = int((first > second).sum()), int((first < second).sum())
    return min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5))) if wins + losses else 1.0


def welch_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Two-sided, for the means of two sets of seeds."""
    from scipy.stats import ttest_ind_from_stats

    summaries = [value for side in (first, second) for value in (mean(side), max(stdev(side), 1e-9), len(side))]
    return float(ttest_ind_from_stats(*summaries, equal_var=False).pvalue)
