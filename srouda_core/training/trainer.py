"""Builds the teacher and the student for their settings, and trains each into a folder."""

import math
import shutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

from torch import Tensor, nn

from ..attacks.threat import Threat
from ..config.choices import Choices
from ..config.schema import Settings
from ..data.prepared import TrainingData
from ..files import fingerprint, locked, remove, replacing
from ..hardware import describe, pick_device, release_memory, seeded
from ..methods.base import Method, Setup, method_class
from ..methods.table import STUDENTS, TEACHERS
from ..methods.views import FeatureViews, PixelViews, Views
from ..models.backbones import usable_resolution
from ..models.checkpoint import read_checkpoint, save_model
from ..models.classifier import Classifier
from ..progress import Progress
from ..records import prefixed
from . import group, strangers
from .building import new_model
from .calibration import calibrate
from .features import teacher_views
from .loop import Loop
from .records import History, Snapshot
from .sampler import derived_seed
from .signs import teachers_agreement

POOLED_ONCE = 64  # the largest resolution at which a pooled copy of the images is kept
WIDEST_DEAD_ZONE = 0.25  # at each end, so that half of the range is always left


@dataclass(frozen=True)
class Trainer:
    settings: Settings
    data: TrainingData
    key: str  # of all that decides the result, so that only a matching run resumes
    record: dict[str, Any]  # the settings to keep in the checkpoint
    cache: Path  # for resume state and features
    progress: Progress
    choices: Choices | None = None
    other_caches: tuple[Path, ...] = ()  # that may hold features

    def pretrain(self, folder: Path, second_opinion: Tensor | None = None) -> None:
        """`second_opinion` holds the classes that a probe gave the first target images."""

        def train(work: Path) -> tuple[Classifier, History]:
            settings = self.settings.pretrain
            teacher = new_model(self.settings, self.data, for_teacher=True)
            views = self._views(teacher)
            method = method_class(TEACHERS[settings.method])(
                Setup(self.settings, self._data_for(teacher), teacher, views)
            )
            history = self._loop("pretrain", method, settings.steps, work).run()
            if second_opinion is not None:
                history.second_opinion = teachers_agreement(views, self.data.target, second_opinion)
            return teacher, history

        self._train_into(folder / "teacher.safetensors", train)

    def self_train(self, teacher_file: Path, folder: Path) -> None:
        def train(work: Path) -> tuple[Classifier, History]:
            teacher = read_checkpoint(teacher_file).model.to(pick_device())
            entry, steps = STUDENTS[self.settings.self_train.method], self.settings.self_train.steps
            if entry is None:
                return teacher, History()
            kind, views = method_class(entry), self._views(teacher)
            strangeness = self._strangeness(views) if kind.learns_strangers else None
            method = self._student_method(kind, views, strangeness, work)
            if isinstance(views, FeatureViews):  # its features are all that is still needed of it
                teacher.network.backbone = nn.Identity()
                release_memory()
            count = self.settings.self_train.snapshots
            due = {round(steps * number / count) for number in range(1, count + 1)}

            def snapshot(done: int) -> None:
                if done in due and not group.rank():
                    tensors = prefixed("student.", method.student.state_dict())
                    tensors |= prefixed("teacher.", method.views.net.state_dict())
                    Snapshot(step=done).write(work / "snapshots" / f"{done:09d}.safetensors", tensors)

            history = self._loop("self-train", method, steps, work).run(snapshot)
            history.notes[:0] = [] if strangeness is None else [strangers.note(strangeness)]
            if self.settings.self_train.calibrate:
                calibrate(method, self.data.target, strangeness)
            return method.student, history

        self._train_into(folder / "model.safetensors", train)

    def _views(self, teacher: Classifier) -> Views:
        return teacher_views(teacher, self.settings, self.data, [self.cache, *self.other_caches], self.progress)

    def _strangeness(self, views: Views) -> Tensor | None:
        return strangers.find(views, self.settings, self._data_for(views.classifier), self.progress)

    def _data_for(self, *models: Classifier) -> TrainingData:
        """Pooling images at every step would cost a small network more than its own passes."""
        side, *others = {model.architecture.resolution for model in models}
        if others or self.settings.pretrain.frozen or side > POOLED_ONCE or side >= self.data.input_shape[1]:
            return self.data
        source, target = (images.pooled(models[0].pool) for images in (self.data.source, self.data.target))
        return replace(self.data, source=source, target=target)

    def _student_method(self, kind: Any, views: Views, strangeness: Tensor | None, work: Path) -> Any:
        settings, wanted, teacher = self.settings, self.settings.model, views.classifier
        side = usable_resolution(wanted.backbone, wanted.resolution, self.data.input_shape[1])
        built = teacher.architecture
        agree = (built.backbone, built.resolution, built.mirror) == (wanted.backbone, side, wanted.mirror)
        agree &= settings.self_train.backbone is None
        agree &= kind.starts_from_teacher and self.data.start is None
        student = deepcopy(teacher) if agree else new_model(settings, self.data, False)
        a_pixel = settings.eps / Threat(settings.eps, settings.norm).diameter(math.prod(self.data.input_shape))
        student.set_dead_zone(min((settings.self_train.dead_zone or 0) * a_pixel, WIDEST_DEAD_ZONE))
        robust = self._robust_model(work) if kind.needs_robust_model else None
        return kind(Setup(settings, self._data_for(student, teacher), student, views, robust, strangeness))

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

    def _train_into(self, file: Path, train: Callable[[Path], tuple[Classifier, History]]) -> None:
        work, device, started = (
            self.cache / "resume" / fingerprint(self.key, file.resolve()),
            pick_device(),
            monotonic(),
        )
        lock = work.with_suffix(f".{group.rank()}.lock")
        with locked(lock, file.parent), seeded(derived_seed(self.settings.seed, file.name), device):
            model, history = train(work)
            group.wait_for_all()
            if not group.rank():
                history.hardware, history.seconds = describe(device), max(history.seconds, monotonic() - started)
                with replacing(file.parent) as draft:
                    save_model(
                        draft / file.name,
                        model,
                        self.data.seen,
                        choices=self.choices,
                        intake=self.data.intake,
                        settings=self.record,
                        eps=self.record.get("eps"),
                        norm=self.settings.norm,
                    )
                    history.write_json(draft / "history.json")
                    if (work / "snapshots").exists():
                        shutil.copytree(work / "snapshots", draft / "snapshots")
                remove(work)
            group.wait_for_all()
