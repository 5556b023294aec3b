"""Builds the teacher and the student for their settings, and trains each into a folder."""

import shutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from ..config.schema import Settings
from ..data.prepared import TrainingData
from ..errors import UserError
from ..files import code_fingerprint, file_fingerprint, fingerprint, locked, remove, replacing, write_json
from ..hardware import describe, pick_device, pick_precision, seeded
from ..methods.base import Method, Setup, method_class
from ..methods.table import STUDENTS, TEACHERS
from ..methods.views import PixelViews
from ..models.backbones import check_backbone, usable_resolution
from ..models.checkpoint import read_checkpoint, save_model
from ..models.classifier import Architecture, Classifier
from ..progress import Progress
from ..tensor_files import prefixed, write_tensors
from . import group
from .familiarity import teachers_unfamiliar_share
from .features import teacher_views
from .loop import Loop
from .sampler import derived_seed

TRAINING_CODE = ("attacks", "config", "data", "methods", "models", "training")
WIDEST_DEAD_ZONE = 0.25  # at each end, so that half of the range is always left


def weight_files(settings: Settings) -> dict[str, Path]:
    named = {
        "model.weights": settings.model.weights,
        "pretrain.weights": settings.pretrain.weights,
        "self_train.robust_weights": settings.self_train.robust_weights,
    }
    return {key: Path(name).expanduser() for key, name in named.items() if name and name not in ("pretrained", "none")}


def check_trainable(settings: Settings) -> None:
    """The checks that need torch or timm."""
    check_backbone(settings.model.backbone, "model.backbone")
    if settings.pretrain.backbone != "same":
        check_backbone(settings.pretrain.backbone, "pretrain.backbone")
    for key, path in weight_files(settings).items():
        if not path.is_file():
            raise UserError(f"{key}: {path} is not a file. Name one, or write `pretrained` or `none`.")
    if entry := STUDENTS[settings.self_train.method]:
        method_class(entry).checked_options(settings.self_train.options)


def new_model(settings: Settings, data: TrainingData, for_teacher: bool, weights: str | None = None) -> Classifier:
    side, mirror = data.input_shape[1], settings.model.mirror
    backbone, resolution, start = settings.model.backbone, min(side, settings.model.resolution), settings.model.weights
    if for_teacher and settings.pretrain.backbone not in ("same", backbone):
        backbone, resolution, start, mirror = settings.pretrain.backbone, side, settings.pretrain.weights, False
    bottleneck = settings.pretrain.bottleneck if for_teacher else 0
    architecture = Architecture(
        backbone, usable_resolution(backbone, resolution), bottleneck, tuple(data.classes), data.input_shape, mirror
    )
    return Classifier(architecture, weights or start).to(pick_device())


@dataclass(frozen=True)
class Trainer:
    settings: Settings
    data: TrainingData
    cache: Path  # for resume state and features
    progress: Progress

    def _key(self, decided_by: Any, files: list[Path]) -> str:
        device = pick_device()
        hardware = (device.type, pick_precision(device, self.settings.precision), group.size())
        contents = [file_fingerprint(file) for file in files]
        return fingerprint(decided_by, contents, self.data.fingerprint(), hardware, code_fingerprint(*TRAINING_CODE))

    def teacher_key(self) -> str:
        files = [path for key, path in weight_files(self.settings).items() if not key.startswith("self_train")]
        return self._key(self.settings.for_teacher(), files)

    def student_key(self, teacher_file: Path) -> str:
        return self._key(self.settings.for_student(), [teacher_file, *weight_files(self.settings).values()])

    def pretrain(self, folder: Path) -> None:
        """Writes teacher.safetensors and history.json."""

        def train(work: Path) -> tuple[Classifier, dict[str, Any]]:
            teacher = new_model(self.settings, self.data, for_teacher=True)
            views = teacher_views(teacher, self.settings, self.data, self.cache, self.progress)
            method = method_class(TEACHERS[self.settings.pretrain.method])(
                Setup(self.settings, self.data, teacher, views)
            )
            history = self._loop("pretrain", method, self.settings.pretrain.steps, work).run()
            return teacher, history | {"unfamiliar": teachers_unfamiliar_share(views, self.data)}

        self._train_into(folder / "teacher.safetensors", self.teacher_key(), self.settings.for_teacher(), train)

    def self_train(self, teacher_file: Path, folder: Path) -> None:
        """Writes model.safetensors, history.json and snapshots/."""

        def train(work: Path) -> tuple[Classifier, dict[str, Any]]:
            teacher = read_checkpoint(teacher_file).model.to(pick_device())
            entry, steps = STUDENTS[self.settings.self_train.method], self.settings.self_train.steps
            if entry is None:
                return teacher, {"steps": 0, "seconds": 0.0, "losses": {}, "notes": []}
            method = self._student_method(method_class(entry), teacher, work)
            count = self.settings.self_train.snapshots
            due = {round(steps * number / count) for number in range(1, count + 1)}

            def snapshot(done: int) -> None:
                if done in due and not group.rank():
                    tensors = prefixed("student.", method.student.state_dict())
                    tensors |= prefixed("teacher.", method.views.net.state_dict())
                    write_tensors(work / "snapshots" / f"{done:09d}.safetensors", "snapshot", tensors, step=done)

            return method.student, self._loop("self-train", method, steps, work).run(snapshot)

        self._train_into(
            folder / "model.safetensors", self.student_key(teacher_file), self.settings.for_student(), train
        )

    def _student_method(self, kind: Any, teacher: Classifier, work: Path) -> Any:
        settings, wanted = self.settings, self.settings.model
        side = usable_resolution(wanted.backbone, min(wanted.resolution, self.data.input_shape[1]))
        built = teacher.architecture
        agree = (built.backbone, built.resolution, built.mirror) == (wanted.backbone, side, wanted.mirror)
        student = deepcopy(teacher) if agree and kind.starts_from_teacher else new_model(settings, self.data, False)
        student.set_dead_zone(min((settings.self_train.dead_zone or 0) * settings.eps, WIDEST_DEAD_ZONE))
        views = teacher_views(teacher, settings, self.data, self.cache, self.progress)
        robust = self._robust_model(work) if kind.needs_robust_model else None
        return kind(Setup(settings, self.data, student, views, robust))

    def _robust_model(self, work: Path) -> Classifier:
        """From the file that the user names, or else from adversarial training on the source."""
        chosen = self.settings.self_train
        robust = new_model(self.settings, self.data, False, chosen.robust_weights)
        if chosen.robust_weights is None:
            settings = self.settings.model_copy(update={"self_train": chosen.model_copy(update={"options": {}})})
            setup = Setup(settings, self.data, robust, PixelViews(robust, settings.pretrain))
            self._loop("source-at", method_class(str(STUDENTS["source-at"]))(setup), chosen.steps, work).run()
        return robust

    def _loop(self, name: str, method: Method, steps: int, work: Path) -> Loop:
        state = work / f"{name}.safetensors"
        return Loop(name, method, steps, self.settings.seed, self.settings.precision, state, self.progress)

    def _train_into(
        self, file: Path, key: str, record: dict[str, Any], train: Callable[[Path], tuple[Classifier, dict[str, Any]]]
    ) -> None:
        # Keyed by settings, data and code, so that only a matching run resumes from it.
        work, device, started = self.cache / "resume" / fingerprint(key, file.resolve()), pick_device(), monotonic()
        lock = work.with_suffix(f".{group.rank()}.lock")
        with locked(lock, file.parent), seeded(derived_seed(self.settings.seed, file.name), device):
            model, history = train(work)
            group.wait_for_all()
            if not group.rank():
                history |= {"hardware": describe(device), "seconds": max(history["seconds"], monotonic() - started)}
                with replacing(file.parent) as draft:
                    save_model(draft / file.name, model, record, self.data.seen, record.get("eps"))
                    write_json(draft / "history.json", history)
                    if (work / "snapshots").exists():
                        shutil.copytree(work / "snapshots", draft / "snapshots")
                remove(work)
            group.wait_for_all()
