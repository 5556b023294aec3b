"""The figures of metrics.json: accuracy clean, under each attack, in the worst case for each image, and certified."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..attacks.bounds import proven
from ..attacks.threat import Threat
from ..config.names import USUAL_EPS
from ..config.schema import Evaluate
from ..data.shards import ImageSet
from ..data.table import STRANGER
from ..hardware import seeded
from ..progress import Progress
from .checks import Checks, run_checks
from .declining import calibration_of, on_strangers, share_of
from .records import Accuracy, Metrics
from .statistics import measured
from .trial import Trial, of_known_classes, seeded_sample

# The sample is the same for every training seed, so that rows and seeds can be compared image by image.
SAMPLE_SEED = 0
EXAMPLES = 8
# So much of a sample, broken by another attack alone, makes that attack run on all images.
CLEARLY_MORE_SHARE, CLEARLY_MORE_IMAGES = 0.01, 2
INCLUDES = {"apgd": ["apgd-short"], "square": ["square-short"], "autoattack": ["apgd-short", "square-short", "square"]}


class Example(NamedTuple):
    adversarial: Tensor
    answer: int


class Robustness(NamedTuple):
    trial: Trial  # of the images of known classes
    metrics: Metrics
    worst_case: Tensor  # for each of them: right when clean, and under every attack that ran on it
    examples: dict[int, Example]  # by row: all of the sample that is right when clean, and a few broken images
    outcomes: dict[str, Tensor]  # for each image of the whole set, to compare models by


def accuracy_of(outcomes: Tensor, labelled: bool = True, n: int | None = None) -> Accuracy:
    share, ci95 = measured(outcomes)
    if labelled:
        return Accuracy(accuracy=share, ci95=ci95, n=n)
    return Accuracy(accuracy=None, ci95=None, unchanged=share, unchanged_ci95=ci95)


def _attack_all(trial: Trial, settings: Evaluate, threat: Threat) -> tuple[dict[str, Tensor], dict[int, Example]]:
    survivors, examples, broken = {}, dict[int, Example](), 0
    for name in dict.fromkeys(settings.attacks):
        robust = survivors[name] = trial.correct.clone()
        for rows in trial.chunks(robust.nonzero().flatten(), name):
            adversarial = trial.attacked(name, rows, threat, settings.restarts)
            answers = trial.judge(rows, adversarial, threat)
            robust[rows] = held = answers == trial.labels[rows]
            for place, (row, is_robust) in enumerate(zip(rows.tolist(), held.tolist(), strict=True)):
                if (row < settings.sample and row not in examples) or (not is_robust and broken < EXAMPLES):
                    examples[row] = Example(adversarial[place].clone(), int(answers[place]))
                    broken += not is_robust
    return survivors, examples


def _escalate(trial: Trial, threat: Threat, worst: Tensor, checks: Checks, done: list[str]) -> list[str]:
    """Takes the checks' finds out of `worst`, and runs on all images each attack that found clearly more."""
    size, escalated = len(checks.robust["pgd40"]), []
    clearly = max(CLEARLY_MORE_IMAGES, CLEARLY_MORE_SHARE * size)
    covered = {*done, *(name for whole in done for name in INCLUDES.get(whole, ()))}
    for name in ("pgd40", "fgsm", "pgd10", "apgd-short", "square-short"):
        if name not in checks.robust and name in covered:
            continue
        sample = checks.robust[name] if name in checks.robust else trial.robust(name, threat, worst[:size])
        found = int((worst[:size] & ~sample).sum())
        worst[:size] &= sample
        if found >= clearly and name not in covered:
            worst &= trial.robust(name, threat, worst, shown=True)
            escalated.append(name)
    if not checks.verdicts["gradients"].passed and "square" not in covered and worst.any():
        worst &= trial.robust("square", threat, worst, shown=True)  # nothing else can give a figure
        escalated.append("square")
    return escalated


def _certified(trial: Trial, threat: Threat, worst: Tensor) -> Accuracy:
    """Broken images are tried too: a proof for one of them would show that the bounds are wrong."""
    certified = trial.correct.clone()
    for rows in trial.chunks(certified.nonzero().flatten(), "certify"):
        certified[rows] = proven(trial.model, trial.pixels(rows), trial.labels[rows].to(trial.device), threat).cpu()
    if (certified & ~worst).any():
        raise RuntimeError("An attack broke a certified image, so the bounds do not hold on this machine.")
    return accuracy_of(certified, trial.labelled)


def measure_robustness(
    model: nn.Module,
    images: ImageSet,
    device: torch.device,
    settings: Evaluate,
    threat: Threat,
    progress: Progress,
    precision: str = "auto",
    threshold: float = 0,
) -> Robustness:
    """The model is on the device, and in eval mode."""
    order = seeded_sample(images, None, SAMPLE_SEED)
    chosen = order[: settings.limit]
    trial = Trial(model, images, of_known_classes(images, chosen), device, precision, settings.step, progress)
    with seeded(SAMPLE_SEED, device):
        survivors, examples = _attack_all(trial, settings, threat)
        worst = torch.stack(list(survivors.values())).all(0)
        with progress.task("checks", 1) as advance:
            checks = run_checks(trial, threat, settings.sample)
            advance(1)
        escalated = _escalate(trial, threat, worst, checks, settings.attacks)
        accepted = trial.confidence >= threshold
        by_row = {"clean": trial.correct, "worst case": worst, "answers, with declining": trial.correct & accepted}
        none = torch.zeros(len(images), dtype=torch.bool)
        outcomes = {name: none.index_put((trial.indices,), right) for name, right in by_row.items()}
        strangers = None
        if images.labels is not None and len(unknown := chosen[images.labels[chosen] == STRANGER]):
            strangers, declined = on_strangers(trial, worst, unknown, threshold, threat, settings.attacks)
            outcomes["answers, with declining"][unknown] = declined

    clean = accuracy_of(trial.correct, trial.labelled)
    metrics = Metrics(
        n=len(trial.rows),
        left_out=len(order) - len(chosen),
        eps=threat.eps,
        norm=threat.norm,
        step=settings.step,
        restarts=settings.restarts,
        clean=clean.accuracy,
        clean_ci95=clean.ci95,
        attacks={name: accuracy_of(robust, trial.labelled) for name, robust in survivors.items()},
        worst_case=accuracy_of(worst, trial.labelled),
        checks=checks.verdicts,
        escalated=escalated,
        certified=_certified(trial, threat, worst) if settings.certify else None,
        threshold=threshold,
        declined=share_of(~accepted),
        calibration=calibration_of(trial) if trial.labelled else None,
        strangers=strangers,
    )
    return Robustness(trial, metrics, worst, examples, outcomes)


def accuracy_over_eps(
    trial: Trial, threat: Threat, sample: int, at_eps: Tensor | None = None
) -> list[tuple[float, float]]:
    """Under PGD-10. What is known at one budget spares attacks at the others: `at_eps` marks the robust images."""
    most = threat.diameter(trial.pixels(trial.rows[:1]).numel()) / 2
    usual = threat.eps or USUAL_EPS[threat.norm]
    robust, curve = trial.correct[:sample].clone(), []
    for budget in sorted({0.0, *(min(most, usual * 2.0**power) for power in range(-2, 4))}):
        if at_eps is not None and budget == threat.eps:
            robust = robust & at_eps[:sample]
        elif budget:
            safe = at_eps[:sample] if at_eps is not None and budget < threat.eps else torch.zeros_like(robust)
            robust = safe | trial.robust("pgd10", threat.at(budget), robust & ~safe)
        curve.append((budget, float(robust.float().mean())))
    return curve
