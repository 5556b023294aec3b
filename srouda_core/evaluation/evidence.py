"""The evaluate stage: metrics.json, and all that the report shows in evidence.safetensors."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from ..attacks.threat import Threat
from ..config.names import OWN_BACKBONES
from ..config.schema import Settings
from ..data.prepared import TaskRecord
from ..data.shards import ImageSet
from ..files import replacing
from ..hardware import describe, pick_device, seeded
from ..models.checkpoint import ModelRecord, read_checkpoint
from ..models.classifier import Classifier
from ..progress import Progress
from ..training.records import History
from .alarm import warnings_of
from .curves import training_curves
from .records import Agreement, Evidence, Metrics, Protocol, RunMetrics, Teacher
from .robustness import EXAMPLES, Example, accuracy_of, accuracy_over_eps, measure_robustness
from .statistics import measured
from .trial import Trial, seeded_sample

# The sample is the same for every training seed, so that rows and seeds can be compared image by image.
SAMPLE_SEED = 0
SIDE_SAMPLES = 8  # the teacher, and the source's held-out images, get this many times `evaluate.sample`
THUMBNAIL = 128


def trial_of(model: Classifier, images: ImageSet, limit: int | None, settings: Settings, progress: Progress) -> Trial:
    device, indices = pick_device(), seeded_sample(images, limit, SAMPLE_SEED)
    return Trial(model.to(device), images, indices, device, settings.precision, settings.evaluate.step, progress)


def _threat(settings: Settings, trained_at: float | None) -> Threat:
    return Threat(next(eps for eps in (settings.evaluate.eps, trained_at, settings.eps) if eps is not None))


def evaluate_model(
    model: Classifier, images: ImageSet, settings: Settings, trained_at: float | None, progress: Progress
) -> Metrics:
    trial = trial_of(model, images, settings.evaluate.limit, settings, progress)
    with seeded(SAMPLE_SEED, trial.device):
        return measure_robustness(trial, settings.evaluate, _threat(settings, trained_at)).metrics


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


def _features(model: Classifier, trial: Trial, threat: Threat, sample: int) -> dict[str, Tensor]:
    """Of clean images and their fully attacked twins (the paper's Figure 3)."""
    clean, adversarial = [], []
    for rows in trial.chunks(trial.rows[:sample]):
        attacked = trial.attacked("pgd10", rows, threat, stop_early=False)
        with torch.no_grad():
            clean.append(model.outputs(trial.pixels(rows)).features)
            adversarial.append(model.outputs(attacked).features)
    return {"features.clean": torch.cat(clean), "features.adversarial": torch.cat(adversarial)}


def _protocol(task: TaskRecord, teacher: ModelRecord, student: ModelRecord, tested_on: str) -> Protocol:
    """From the checkpoints, whatever the settings are by now."""
    pretrain, self_train = teacher.settings["pretrain"], student.settings["self_train"]
    return Protocol(
        **task.model_dump(include={"source", "target", "protocol"}),
        tested_on=tested_on,
        preset=student.settings["preset"],
        method=self_train["method"],
        pretraining=pretrain["method"] if pretrain["steps"] else "none",
        teacher_backbone=teacher.architecture.backbone,
        backbone=student.architecture.backbone,
        resolution=student.architecture.resolution,
        weights=Path(student.settings["model"]["weights"]).name,
        robust_weights=self_train["robust_weights"] and Path(self_train["robust_weights"]).name,
        training_eps=student.settings["eps"],
        seed=student.settings["seed"],
    )


def gather_evidence(
    data: Path, teacher_folder: Path, student_folder: Path, settings: Settings, folder: Path, progress: Progress
) -> RunMetrics:
    model, record, _ = read_checkpoint(student_folder / "model.safetensors")
    teacher, teachers_record, _ = read_checkpoint(teacher_folder / "teacher.safetensors")
    chosen, threat, sample = settings.evaluate, _threat(settings, record.eps), settings.evaluate.sample
    images, folders = (
        ImageSet.open(data / f"{chosen.domain}_test"),
        {"teacher": teacher_folder, "student": student_folder},
    )
    histories = {name: History.read_json(home / "history.json") for name, home in folders.items()}
    trial = trial_of(model, images, chosen.limit, settings, progress)
    side_limit = min(len(trial.rows), SIDE_SAMPLES * sample)
    teachers = trial_of(teacher, images, side_limit, settings, progress)
    source = ImageSet.open(data / "source_test")
    on_source = trial_of(model, source, SIDE_SAMPLES * sample, settings, progress)
    teacher_on_source = trial_of(teacher, source, 2 * sample, settings, progress)

    with seeded(SAMPLE_SEED, trial.device):
        robustness = measure_robustness(trial, chosen, threat)
        with progress.task("figures", 4) as advance:
            over_eps = {}
            for name, each in (("student", trial), ("teacher", teachers)):
                over_eps[name] = accuracy_over_eps(each, threat, sample)
                advance(1)
            curves = training_curves(trial, teacher, student_folder / "snapshots", threat, sample)
            advance(1)
            features = _features(model, trial, threat, sample)
            advance(1)

    task = TaskRecord.read_json(data / "task.json")
    opinion, pretrained = histories["teacher"].second_opinion, teacher.architecture.backbone not in OWN_BACKBONES
    share, ci95 = measured(trial.predictions[:side_limit] == teachers.predictions)
    teachers_accuracy = accuracy_of(teachers.correct) if trial.labelled else None
    metrics = RunMetrics(
        **dict(robustness.metrics),
        teacher=Teacher(
            n=side_limit,
            clean=teachers_accuracy,
            agreement=Agreement(share=share, ci95=ci95),
            source=accuracy_of(teacher_on_source.correct, n=len(teacher_on_source.rows)),
            second_opinion=opinion,
        ),
        source_held_out=accuracy_of(on_source.correct, n=len(on_source.rows)),
        feature_distance=float((features["features.clean"] - features["features.adversarial"]).norm(dim=1).mean()),
        warnings=list(warnings_of(trial, teachers, teacher_on_source, opinion, pretrained, model.classes)),
        choices=record.choices,
        duplicates=task.duplicates,
        setup=_protocol(task, teachers_record, record, chosen.domain),
    )
    unsure = trial.confidence.argsort(stable=True)[: 2 * EXAMPLES]
    tensors = {
        "labels": trial.labels.clone(),
        "predictions": trial.predictions,
        "worst_case": robustness.worst_case,
        "unsure.clean": _thumbnails(trial.pixels(unsure)),
        "unsure.labels": trial.predictions[unsure],
        "unsure.confidence": trial.confidence[unsure],
    }
    tensors |= features | _gallery("held", trial, robustness.robust) | _gallery("fell", trial, robustness.broken)
    shown, hardware = min(sample, len(trial.rows)), describe(trial.device)
    evidence = Evidence(
        classes=model.classes, over_eps=over_eps, curves=curves, histories=histories, sample=shown, hardware=hardware
    )
    with replacing(folder) as draft:
        metrics.write_json(draft / "metrics.json")
        evidence.write(draft / "evidence.safetensors", tensors)
    return metrics
