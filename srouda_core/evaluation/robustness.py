"""The figures of metrics.json: accuracy clean, under each attack, and in the worst case for each image."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..attacks.threat import Threat
from ..config.schema import Evaluate
from .checks import run_checks
from .records import Accuracy, Metrics
from .statistics import measured
from .trial import Trial

EXAMPLES = 8


class Example(NamedTuple):
    row: int
    adversarial: Tensor
    answer: int


class Robustness(NamedTuple):
    metrics: Metrics
    worst_case: Tensor  # for each image: right when clean, and under every attack that ran on it
    robust: list[Example]
    broken: list[Example]


def accuracy_of(outcomes: Tensor, labelled: bool = True, n: int | None = None) -> Accuracy:
    share, ci95 = measured(outcomes)
    if labelled:
        return Accuracy(accuracy=share, ci95=ci95, n=n)
    return Accuracy(accuracy=None, ci95=None, unchanged=share, unchanged_ci95=ci95)


def measure_robustness(trial: Trial, settings: Evaluate, threat: Threat) -> Robustness:
    attacks, worst = {}, trial.correct.clone()
    examples: dict[bool, dict[int, Example]] = {True: {}, False: {}}  # by whether the image was robust
    for name in dict.fromkeys(settings.attacks):
        robust = trial.correct.clone()
        for rows in trial.chunks(robust.nonzero().flatten(), name):
            adversarial = trial.attacked(name, rows, threat, settings.restarts)
            answers = trial.judge(rows, adversarial, threat)
            robust[rows] = answers == trial.labels[rows]
            for outcome, kept in examples.items():
                for place in (robust[rows] == outcome).nonzero().flatten()[: EXAMPLES - len(kept)].tolist():
                    row = int(rows[place])
                    kept.setdefault(row, Example(row, adversarial[place].clone(), int(answers[place])))
        attacks[name] = accuracy_of(robust, trial.labelled)
        worst &= robust

    with trial.progress.task("checks", 1) as advance:
        checks = run_checks(trial, threat, settings.sample)
        advance(1)
    worst[: len(checks.robust)] &= checks.robust
    clean = accuracy_of(trial.correct, trial.labelled)
    metrics = Metrics(
        n=len(trial.rows),
        left_out=len(trial.images) - len(trial.rows),
        eps=threat.eps,
        step=settings.step,
        restarts=settings.restarts,
        clean=clean.accuracy,
        clean_ci95=clean.ci95,
        attacks=attacks,
        worst_case=accuracy_of(worst, trial.labelled),
        checks=checks.verdicts,
    )
    unbroken = [example for example in examples[True].values() if worst[example.row]]
    return Robustness(metrics, worst, unbroken, list(examples[False].values()))


def accuracy_over_eps(trial: Trial, threat: Threat, sample: int) -> list[tuple[float, float]]:
    """Under PGD-10. An image that is broken at one budget is broken at all larger ones, and is not attacked again."""
    budgets = sorted({0.0, *(min(0.5, (threat.eps or 8 / 255) * 2.0**power) for power in range(-2, 4))})
    robust, curve = torch.ones(min(sample, len(trial.rows)), dtype=torch.bool), []
    for budget in budgets:
        robust = trial.robust("pgd10", threat.at(budget), robust)
        curve.append((budget, float(robust.float().mean())))
    return curve
