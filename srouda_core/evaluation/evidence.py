"""The evaluate stage: metrics.json, and all that the report shows in evidence.safetensors."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..attacks.named import threat_of
from ..attacks.threat import Threat
from ..config.names import OWN_BACKBONES
from ..config.schema import Settings
from ..data.prepared import TaskRecord
from ..data.shards import ImageSet
from ..files import replacing
from ..hardware import describe, pick_device, release_memory, seeded
from ..models.checkpoint import Checkpoint, ModelRecord, read_checkpoint
from ..models.classifier import Classifier
from ..progress import Progress
from ..training.records import History
from .alarm import warnings_of
from .curves import training_curves
from .declining import share_of
from .exhibits import exhibits_of
from .records import Evidence, Protocol, RunMetrics, Teacher
from .robustness import SAMPLE_SEED, Robustness, accuracy_of, accuracy_over_eps, measure_robustness
from .trial import Trial, seeded_sample

SIDE_SAMPLES = 4  # the teacher, and the source's held-out images, get this many times `evaluate.sample`
FEWEST_ATTACKED = 8  # of a pretrained teacher, which gets a quarter of the sample


class Evaluation(NamedTuple):
    metrics: RunMetrics
    record: Evidence
    tensors: dict[str, Tensor]

    @classmethod
    def open(cls, folder: Path) -> Evaluation:
        return cls(RunMetrics.read_json(folder / "metrics.json"), *Evidence.read(folder / "evidence.safetensors"))

    def write(self, folder: Path) -> None:
        with replacing(folder) as draft:
            self.metrics.write_json(draft / "metrics.json")
            self.record.write(draft / "evidence.safetensors", self.tensors)


def threat_for(record: ModelRecord, settings: Settings) -> Threat:
    """What the settings ask for, or else what the model trained against. A budget holds for its own norm alone."""
    own = Threat(settings.eps, settings.norm) if record.eps is None else Threat(record.eps, record.norm)
    norm, eps = settings.evaluate.norm or own.norm, settings.evaluate.eps
    return own if eps is None and norm == own.norm else threat_of(eps, norm)


def measure(
    checkpoint: Checkpoint, images: ImageSet, settings: Settings, threat: Threat, progress: Progress
) -> Robustness:
    model, chosen = checkpoint.model.to(device := pick_device()), settings.evaluate
    if chosen.certify is None:
        chosen = chosen.model_copy(update={"certify": checkpoint.record.setting("self_train.method") == "certified"})
    return measure_robustness(model, images, device, chosen, threat, progress, settings.precision, model.threshold)


def protocol_of(student: ModelRecord, source: str, target: str, tested_on: str) -> Protocol:
    """From the checkpoint, whatever the settings are by now."""
    robust_weights, teacher = student.setting("self_train.robust_weights"), student.setting("pretrain.backbone", "same")
    return Protocol(
        source=source,
        target=target,
        protocol="transductive" if student.intake.transductive else "inductive",
        tested_on=tested_on,
        preset=student.setting("preset", "none"),
        method=student.setting("self_train.method", "none"),
        pretraining=student.setting("pretrain.method") if student.setting("pretrain.steps") else "none",
        teacher_backbone=student.architecture.backbone if teacher == "same" else teacher,
        backbone=student.architecture.backbone,
        resolution=student.architecture.resolution,
        weights=Path(student.setting("model.weights", "none")).name,
        robust_weights=robust_weights and Path(robust_weights).name,
        training_eps=student.setting("eps", student.eps or 0),
        seed=student.setting("seed", 0),
    )


def illustrated(checkpoint: Checkpoint, found: Robustness, setup: Protocol, sample: int) -> Evaluation:
    """All that can be shown of a model without its teacher and its training."""
    trial, model = found.trial, checkpoint.model
    with seeded(SAMPLE_SEED, trial.device):
        over_eps = accuracy_over_eps(trial, found.metrics.threat, sample, found.worst_case)
        tensors = exhibits_of(model, found, sample)
    distance = float((tensors["features.clean"] - tensors["features.adversarial"]).norm(dim=1).mean())
    metrics = RunMetrics(
        **dict(found.metrics), feature_distance=distance, choices=checkpoint.record.choices, setup=setup
    )
    shown, hardware = min(sample, len(trial.rows)), describe(trial.device)
    record = Evidence(
        classes=model.classes, over_eps={"student": over_eps}, curves=[], histories={}, sample=shown, hardware=hardware
    )
    return Evaluation(metrics, record, tensors)


def gather_evidence(
    data: Path, teacher_folder: Path, student_folder: Path, settings: Settings, folder: Path, progress: Progress
) -> RunMetrics:
    student = read_checkpoint(student_folder / "model.safetensors")
    teacher, teachers_record, _ = read_checkpoint(teacher_folder / "teacher.safetensors")
    chosen, threat, sample = settings.evaluate, threat_for(student.record, settings), settings.evaluate.sample
    images, source = (ImageSet.open(data / f"{domain}_test") for domain in (chosen.domain, "source"))
    found, task = measure(student, images, settings, threat, progress), TaskRecord.read_json(data / "task.json")
    trial, pretrained = found.trial, teacher.architecture.backbone not in OWN_BACKBONES

    def side_trial(model: Classifier, among: ImageSet, indices: Tensor) -> Trial:
        exact = model is student.model or not pretrained
        return Trial(model.to(trial.device), among, indices, trial.device, settings.precision, chosen.step, exact=exact)

    of_source = seeded_sample(source, SIDE_SAMPLES * sample, SAMPLE_SEED)
    teachers = side_trial(teacher, images, trial.indices[: SIDE_SAMPLES * sample])
    on_source, teacher_on_source = (
        side_trial(student.model, source, of_source),
        side_trial(teacher, source, of_source[: 2 * sample]),
    )
    setup = protocol_of(student.record, task.source, task.target, chosen.domain)
    setup.protocol, setup.teacher_backbone = task.protocol, teacher.architecture.backbone
    setup.pretraining = protocol_of(teachers_record, "", "", "").pretraining

    with seeded(SAMPLE_SEED, trial.device), progress.task("figures", 4) as advance:
        evaluation = metrics, record, _ = illustrated(student, found, setup, sample)
        advance(1)
        release_memory()
        attacked = max(FEWEST_ATTACKED, sample // 4) if pretrained else sample
        record.over_eps["teacher"] = accuracy_over_eps(teachers, threat, attacked)
        advance(1)
        record.curves = training_curves(trial, teacher, student_folder / "snapshots", threat, sample)
        advance(1)
        homes = {"teacher": teacher_folder, "student": student_folder}
        record.histories = {name: History.read_json(home / "history.json") for name, home in homes.items()}
        opinion = record.histories["teacher"].second_opinion
        metrics.teacher = Teacher(
            n=len(teachers.rows),
            clean=accuracy_of(teachers.correct) if trial.labelled else None,
            agreement=share_of(trial.predictions[: len(teachers.rows)] == teachers.predictions),
            source=accuracy_of(teacher_on_source.correct, n=len(teacher_on_source.rows)),
            second_opinion=opinion,
        )
        metrics.source_held_out, metrics.duplicates = (
            accuracy_of(on_source.correct, n=len(on_source.rows)),
            task.duplicates,
        )
        metrics.warnings = list(warnings_of(trial, teachers, teacher_on_source, opinion, pretrained, student.model))
        advance(1)
    evaluation.write(folder)
    return metrics
