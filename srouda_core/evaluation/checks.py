"""Checks that a robustness figure is real: against gradient masking, and against collapse."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..attacks.ascent import cross_entropy, input_gradient
from ..attacks.threat import Threat
from ..hardware import chunk_size, full_precision
from .records import Check
from .trial import Trial

# Random starts flip a few borderline images either way.
SLACK_SHARE, SLACK_IMAGES = 0.02, 2
ZERO_GRADIENT_SHARE = 0.1
COVERED_SHARE = 2 / 3
ONE_CLASS_SHARE = 0.98


class Checks(NamedTuple):
    verdicts: dict[str, Check]
    robust: dict[str, Tensor]  # for each attack that the checks ran at ε, which of the sample withstood it


def _verdict(passed: object, claim: str, detail: str, meaning: str) -> Check:
    return Check(passed=bool(passed), claim=claim, detail=detail if passed else f"{detail} {meaning}")


def _zero_gradient_share(trial: Trial, rows: Tensor) -> float:
    """Of plain cross-entropy, as other tools attack with it; our own loss does not saturate."""
    zeros = 0
    for chunk in rows.split(chunk_size(trial.pixels(rows[:1]))):
        with full_precision(trial.device):
            labels = trial.labels[chunk].to(trial.device)
            gradient, _ = input_gradient(trial.model, cross_entropy, trial.pixels(chunk), labels)
        zeros += int(((gradient == 0).flatten(1).all(1) | gradient.isnan().flatten(1).any(1)).sum())
    return zeros / len(rows)


def _repeatability(trial: Trial) -> Check:
    images = trial.pixels(trial.rows[:8])
    first, second = (trial.attacker.logits(images) for _ in range(2))
    change = float((first - second).nan_to_num().abs().max())
    return _verdict(
        change <= 1e-3 * float(first.nan_to_num(0, 0, 0).std()),
        "The model is deterministic",
        f"Two passes over the same images give logits up to {change:.2g} apart.",
        "These attacks do not average over a randomised defence, so the robust figures may be too high.",
    )


def _coverage(trial: Trial) -> Check:
    counts = trial.predictions.bincount()
    used, top = int((counts > 0).sum()), float(counts.max() / counts.sum())
    if trial.labelled:
        present = trial.labels.unique()
        covered = int(torch.isin(present, trial.predictions).sum())
        passed = max(covered, used) >= COVERED_SHARE * len(present)
        detail = (
            f"{covered} of the {len(present)} classes in the test images are predicted; the commonest takes {top:.0%}."
        )
        meaning = "The model has collapsed onto some of them, and giving fewer answers only looks robust."
    else:
        passed = top < ONE_CLASS_SHARE or len(trial.predictions) < 10
        detail = f"{used} class(es) are predicted; the commonest takes {top:.0%}."
        meaning = "Unless the target really is one class, the model has collapsed, and only looks robust."
    return _verdict(passed, "Predictions cover the classes", detail, meaning)


def run_checks(trial: Trial, threat: Threat, sample: int) -> Checks:
    rows = trial.rows[:sample]
    correct, slack = trial.correct[rows], max(SLACK_IMAGES, SLACK_SHARE * len(rows))
    survivors = {name: trial.robust(name, threat, correct) for name in ("fgsm", "pgd10", "pgd40")}
    # Square costs most, and says nothing on an image that a gradient has already broken.
    survivors["square-short"] = trial.robust("square-short", threat, survivors["pgd10"])
    count = {name: int(robust.sum()) for name, robust in survivors.items()}
    huge = threat.at(threat.diameter(trial.pixels(rows[:1]).numel()))
    left = int(trial.robust("pgd40", huge, correct).sum())
    zeros = _zero_gradient_share(trial, rows)

    def no_weaker(strong: str, weak: str, claim: str, detail: str = "") -> Check:
        usual = f"Of {len(rows)} images, {count[strong]} are robust to {strong} and {count[weak]} to {weak}."
        return _verdict(count[strong] <= count[weak] + slack, claim, detail or usual, masked)

    masked = "Gradients mislead the attack, so the robust figures are too high."
    verdicts = {
        "more_steps": no_weaker("pgd40", "pgd10", "More steps do no worse than fewer"),
        "pgd_beats_fgsm": no_weaker("pgd10", "fgsm", "PGD does no worse than FGSM"),
        "gradient_free": no_weaker(
            "pgd10",
            "square-short",
            "A gradient-free attack does not beat PGD",
            f"Of the {count['pgd10']} images robust to pgd10, {count['square-short']} are also robust to square-short.",
        ),
        "huge_eps": _verdict(
            left <= slack,
            "A huge ε leaves nothing",
            f"Of {len(rows)} images, {left} are robust at ε = {huge.eps:g}.",
            masked,
        ),
        "gradients": _verdict(
            zeros <= ZERO_GRADIENT_SHARE,
            "Gradients are not zero",
            f"The gradient of cross-entropy is zero or NaN on {zeros:.0%} of {len(rows)} images.",
            "The model masks its gradients, and attacks that follow them can miss weak images.",
        ),
        "deterministic": _repeatability(trial),
        "class_coverage": _coverage(trial),
    }
    return Checks(verdicts, survivors)
