"""The evaluate stage: metrics.json, and all that the report shows in evidence.safetensors."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..config.schema import Settings
from ..data.folders import some
from ..data.shards import ImageSet
from ..files import read_json, replacing, write_json
from ..hardware import describe, pick_device, seeded
from ..models.checkpoint import load_model
from ..models.classifier import Classifier
from ..progress import Progress
from ..tensor_files import write_tensors
from .curves import training_curves
from .robustness import EXAMPLES, Example, accuracy_over_eps, measure_robustness
from .statistics import measured, wilson
from .trial import Trial, seeded_sample

# The sample is the same for every training seed, so that rows and seeds can be compared image by image.
SAMPLE_SEED = 0
SIDE_SAMPLES = 8  # the teacher, and the source's held-out images, get this many times `evaluate.sample`
THUMBNAIL = 128
TRAILING = 0.1
UNFAMILIAR = 0.4  # the most that Office-31, whose domains share their classes, gives


def trial_of(model: Classifier, images: ImageSet, limit: int | None, settings: Settings, progress: Progress) -> Trial:
    device, indices = pick_device(), seeded_sample(images, limit, SAMPLE_SEED)
    return Trial(model.to(device), images, indices, device, settings.precision, settings.evaluate.step, progress)


def evaluate_model(model: Classifier, images: ImageSet, settings: Settings, progress: Progress) -> dict[str, Any]:
    trial = trial_of(model, images, settings.evaluate.limit, settings, progress)
    with seeded(SAMPLE_SEED, trial.device):
        return measure_robustness(trial, settings.evaluate, settings.evaluation_eps).metrics


def _thumbnails(images: Tensor) -> Tensor:
    if images.shape[-1] > THUMBNAIL:
        images = F.interpolate(images, THUMBNAIL, mode="nearest-exact")  # averaging would hide the perturbation
    return (images * 255).round().byte()


def _gallery(name: str, trial: Trial, examples: list[Example]) -> dict[str, Tensor]:
    if not examples:
        return {}
    rows = torch.tensor([example.row for example in examples])
    return {
        f"{name}.clean": _thumbnails(trial.pixels(rows)),
        f"{name}.adversarial": _thumbnails(torch.stack([example.adversarial for example in examples])),
        f"{name}.labels": trial.labels[rows],
        f"{name}.answers": torch.tensor([example.answer for example in examples]),
    }


def _features(model: Classifier, trial: Trial, eps: float, sample: int) -> dict[str, Tensor]:
    """Of clean images and their fully attacked twins (the paper's Figure 3)."""
    clean, adversarial = [], []
    for rows in trial.chunks(trial.rows[:sample], None):
        attacked = trial.attacked("pgd10", rows, eps, stop_early=False)
        with torch.no_grad():
            clean.append(model.outputs(trial.pixels(rows)).features)
            adversarial.append(model.outputs(attacked).features)
    return {"features.clean": torch.cat(clean), "features.adversarial": torch.cat(adversarial)}


def _warnings(trial: Trial, teacher: Trial, classes: list[str], histories: dict[str, Any]) -> list[str]:
    warnings, shared = [], len(teacher.rows)
    agreement = float((trial.predictions[:shared] == teacher.predictions).float().mean())
    behind = float(teacher.correct.float().mean() - trial.correct[:shared].float().mean())
    if behind > TRAILING if trial.labelled else agreement < 1 - TRAILING:
        gap = f"is {100 * behind:.0f} points less accurate" if trial.labelled else f"agrees on only {agreement:.0%}"
        warnings.append(f"The student trails its teacher: it {gap} on held-out images. Raise `effort`, or lower `eps`.")
    sizes = trial.labels.bincount()
    right = trial.labels[trial.correct].bincount(minlength=len(sizes))
    counts = zip(classes, right.tolist(), sizes.tolist(), strict=False)
    if missed := [name for name, hits, size in counts if size and wilson(hits, size)[1] < 0.5]:
        warnings.append(f"Most clean images are classified wrongly in these classes: {some(missed)}.")
    if (share := histories["teacher"]["unfamiliar"]) > UNFAMILIAR:
        warnings.append(
            f"{share:.0%} of the target images look like no source class, and each is still given one. "
            "Check that the target shows the source's classes."
        )
    return warnings


def gather_evidence(
    data: Path, teacher_folder: Path, student_folder: Path, settings: Settings, folder: Path, progress: Progress
) -> None:
    model, teacher = (
        load_model(student_folder / "model.safetensors"),
        load_model(teacher_folder / "teacher.safetensors"),
    )
    chosen, eps, task = settings.evaluate, settings.evaluation_eps, read_json(data / "task.json")
    images, sample = ImageSet.open(data / f"{chosen.domain}_test"), chosen.sample
    histories = {
        "teacher": read_json(teacher_folder / "history.json"),
        "student": read_json(student_folder / "history.json"),
    }
    trial = trial_of(model, images, chosen.limit, settings, progress)
    side_limit = min(len(trial.rows), SIDE_SAMPLES * sample)
    teachers = trial_of(teacher, images, side_limit, settings, progress)
    on_source = trial_of(model, ImageSet.open(data / "source_test"), SIDE_SAMPLES * sample, settings, progress)

    with seeded(SAMPLE_SEED, trial.device):
        robustness = measure_robustness(trial, chosen, eps)
        with progress.task("figures", 4) as advance:
            over_eps = {}
            for name, each in (("student", trial), ("teacher", teachers)):
                over_eps[name] = accuracy_over_eps(each, eps, sample)
                advance(1)
            curves = training_curves(trial, teacher, student_folder / "snapshots", eps, sample)
            advance(1)
            features = _features(model, trial, eps, sample)
            advance(1)

    agreement = measured(trial.predictions[:side_limit] == teachers.predictions, "share")
    metrics = robustness.metrics | {
        "teacher": {
            "n": side_limit,
            "clean": measured(teachers.correct) if trial.labelled else None,
            "agreement": agreement,
        },
        "source_held_out": {"n": len(on_source.rows), **measured(on_source.correct)},
        "feature_distance": float((features["features.clean"] - features["features.adversarial"]).norm(dim=1).mean()),
        "warnings": _warnings(trial, teachers, model.classes, histories),
        "setup": {
            "source": task["source"],
            "target": task["target"],
            "tested_on": chosen.domain,
            "protocol": task["protocol"],
            "checkpoint": "last",
            "preset": settings.preset,
            "method": settings.self_train.method,
            "pretraining": settings.pretrain.method if settings.pretrain.steps else "none",
            "teacher_backbone": teacher.architecture.backbone,
            "backbone": model.architecture.backbone,
            "resolution": model.architecture.resolution,
            "weights": Path(settings.model.weights).name,
            "robust_weights": settings.self_train.robust_weights and Path(settings.self_train.robust_weights).name,
            "training_eps": settings.eps,
            "seed": settings.seed,
        },
    }
    unsure = trial.confidence.argsort(stable=True)[: 2 * EXAMPLES]
    tensors = {
        "labels": trial.labels.clone(),
        "predictions": trial.predictions,
        "worst_case": robustness.worst_case,
        "unsure.clean": _thumbnails(trial.pixels(unsure)),
        "unsure.labels": trial.predictions[unsure],
        "unsure.confidence": trial.confidence[unsure],
    }
    tensors |= features | _gallery("held", trial, robustness.held) | _gallery("fell", trial, robustness.fell)
    record: dict[str, Any] = {"classes": model.classes, "over_eps": over_eps, "curves": curves, "histories": histories}
    record |= {"sample": min(sample, len(trial.rows)), "hardware": describe(trial.device)}
    with replacing(folder) as draft:
        write_json(draft / "metrics.json", metrics)
        write_tensors(draft / "evidence.safetensors", "evidence", tensors, **record)
