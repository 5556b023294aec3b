"""The figures of metrics.json: accuracy clean, under each attack, and in the worst case for each image."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..config.schema import Evaluate
from ..tensor_files import FORMAT
from .checks import run_checks
from .statistics import measured
from .trial import Trial

EXAMPLES = 8


@dataclass(frozen=True)
class Example:
    row: int
    adversarial: Tensor
    answer: int


@dataclass(frozen=True)
class Robustness:
    metrics: dict[str, Any]
    worst_case: Tensor  # for each image: right when clean, and under every attack that ran on it
    held: list[Example]
    fell: list[Example]


def _figure(standing: Tensor, labelled: bool) -> dict[str, Any]:
    """Without labels there is no accuracy, only the share of answers that the attack left unchanged."""
    if labelled:
        return measured(standing)
    share = measured(standing)
    return {"accuracy": None, "ci95": None, "unchanged": share["accuracy"], "unchanged_ci95": share["ci95"]}


def measure_robustness(trial: Trial, settings: Evaluate, eps: float) -> Robustness:
    attacks, worst = {}, trial.correct.clone()
    held: list[Example] = []
    fell: dict[int, Example] = {}
    for name in dict.fromkeys(settings.attacks):
        standing = trial.correct.clone()
        for rows in trial.chunks(standing.nonzero().flatten(), name):
            adversarial = trial.attacked(name, rows, eps, settings.restarts)
            answers = trial.judge(rows, adversarial, eps)
            standing[rows] = answers == trial.labels[rows]
            for place in (~standing[rows]).nonzero().flatten()[: EXAMPLES - len(fell)].tolist():
                fell.setdefault(
                    int(rows[place]), Example(int(rows[place]), adversarial[place].clone(), int(answers[place]))
                )
            for place in standing[rows].nonzero().flatten()[: EXAMPLES - len(held)].tolist():
                held.append(Example(int(rows[place]), adversarial[place].clone(), int(answers[place])))
        attacks[name] = _figure(standing, trial.labelled)
        worst &= standing

    with trial.progress.task("checks", 1) as advance:
        checks = run_checks(trial, eps, settings.sample)
        advance(1)
    worst[: len(checks.standing)] &= checks.standing
    clean = _figure(trial.correct, trial.labelled)
    metrics = {
        "format": FORMAT,
        "n": len(trial.rows),
        "left_out": len(trial.images) - len(trial.rows),
        "eps": eps,
        "step": settings.step,
        "restarts": settings.restarts,
        "clean": clean["accuracy"],
        "clean_ci95": clean["ci95"],
        "attacks": attacks,
        "worst_case": _figure(worst, trial.labelled),
        "checks": checks.verdicts,
    }
    return Robustness(metrics, worst, [example for example in held if worst[example.row]], list(fell.values()))


def accuracy_over_eps(trial: Trial, eps: float, sample: int) -> list[list[float]]:
    """Under PGD-10. An image that fell at one budget has fallen at all larger ones, and is not attacked again."""
    budgets = sorted({0.0, *(min(0.5, (eps or 8 / 255) * 2.0**power) for power in range(-2, 4))})
    standing, curve = torch.ones(min(sample, len(trial.rows)), dtype=torch.bool), []
    for budget in budgets:
        standing = trial.standing("pgd10", budget, standing)
        curve.append([budget, float(standing.float().mean())])
    return curve
