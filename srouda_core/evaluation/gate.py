"""Whether a model may ship: floors under its figures, and a comparison with another model, image by image."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..errors import UserError
from .records import Metrics
from .robustness import Robustness
from .statistics import paired_p_value

SIGNIFICANCE = 0.05  # the most chance that a model which is as good as the other is stopped


class Finding(NamedTuple):
    passed: bool
    text: str


def floors(metrics: Metrics, required: Mapping[str, float]) -> Iterator[Finding]:
    figures = metrics.shares | ({"h-score": metrics.strangers.clean.h_score} if metrics.strangers else {})
    for name, floor in required.items():
        if name not in figures:
            raise UserError(f"--require {name}: the test images hold no class that the model lacks.")
        yield Finding(figures[name] >= floor, f"{name} is {figures[name]:.2%}, and {floor:.2%} is required.")
    if metrics.failures and required.keys() - {"clean", "h-score", "certified"}:
        yield Finding(False, "A check failed, so the figures under attack cannot be trusted.")


def comparison(new: Robustness, old: Robustness) -> Iterator[Finding]:
    """One-sided sign tests over the images on which the two differ, which share the significance level."""
    for name, ours in new.outcomes.items():
        theirs = old.outcomes[name]
        gained, lost = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
        chance = paired_p_value(ours, theirs) / 2
        real = gained != lost and chance < SIGNIFICANCE / len(new.outcomes)
        verdict = f"{'worse' if lost > gained else 'better'} (p = {chance:.2g})" if real else "within noise"
        yield Finding(not (real and lost > gained), f"{name}: {gained:,} image(s) gained and {lost:,} lost; {verdict}.")
    if new.metrics.failures and not old.metrics.failures:
        yield Finding(False, "A check failed that the other model passes.")
