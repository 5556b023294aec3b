"""What every method of the second stage has: a student, its adversary, and the teacher's labels."""

from typing import ClassVar

import torch
from torch import Tensor

from ..config.schema import Augment
from ..data.augment import augment
from ..data.shards import Batch, ImageSet
from ..errors import UserError, suggestion
from ..hardware import chunk_size
from ..models.classifier import Outputs, evaluating
from .adversary import Adversary
from .base import Batches, Method, Setup, Step, Stream, Trainable
from .losses import one_hot

HELD_BACK_ONE_IN, MOST_HELD_BACK = 16, 256  # target images that calibrate the student, and do not train it


class Student(Method):
    """Everything that a subclass registers trains with the student, unless it overrides `trainables`."""

    reads: ClassVar[tuple[str, ...]] = ("source", "target")  # the last of these is the stream that is attacked
    starts_from_teacher: ClassVar[bool] = True
    sampling: ClassVar[str] = "bilinear"  # of augmentation
    learns_strangers: ClassVar[bool] = False
    needs_robust_model: ClassVar[bool] = False
    defaults: ClassVar[dict[str, float]] = {}  # the published weights, which self_train.options may change

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.settings, self.views, self.student = setup.settings.self_train, setup.teacher, setup.model
        self.options = self.checked_options(self.settings.options)
        self.classes, self.width = self.student.network.head.linear.weight.shape
        self.adversary = Adversary(self.student, setup.settings)
        self.streams = {name: Stream(getattr(setup.data, name), self.settings.batch) for name in self.reads}
        self.held_back = min(len(setup.data.target) // HELD_BACK_ONE_IN, MOST_HELD_BACK) * self.settings.calibrate
        if self.held_back and "target" in self.streams:
            trains = torch.arange(len(setup.data.target)) >= self.held_back
            self.streams["target"] = self.streams["target"]._replace(weights=trains.float())

    @classmethod
    def checked_options(cls, options: dict[str, float]) -> dict[str, float]:
        for key in options.keys() - cls.defaults.keys():
            hint = suggestion(key, cls.defaults) if cls.defaults else "It has none: remove the key."
            raise UserError(f"self_train.options.{key}: {cls.__name__} has no such option. {hint}")
        return cls.defaults | options

    def trainables(self) -> dict[str, Trainable]:
        return {"student": Trainable(self.settings, [self])}

    def view(self, batch: Batch, changes: Augment | None = None) -> Tensor:
        return augment(self.student.pooled(batch.images), changes or self.settings.augment, self.sampling)

    def outputs(self, *views: Tensor) -> list[Outputs]:
        """One pass for all, so that batch norm sees the mixture whose statistics it will keep."""
        return self.student.network.outputs(torch.cat(views)).split([len(view) for view in views])

    def pseudo_labels(self, target: Batch) -> Tensor:
        """Class probabilities; one-hot unless the labels are soft."""
        with torch.no_grad(), evaluating(self.views.net):
            logits: Tensor = self.views.net(self.views.target(target))
        return logits.softmax(1) if self.settings.soft_labels else one_hot(logits.argmax(1), logits)

    def teachers_labels(self, target: ImageSet, count: int) -> Tensor:
        """Of the first target images, strangers or not."""
        chunks = torch.arange(min(len(target), count)).split(chunk_size(target.shards[0]))
        device = self.student.network.mean.device
        return torch.cat([Student.pseudo_labels(self, target.batch(chunk, device)) for chunk in chunks])

    def review(self, batches: Batches, step: Step) -> None:
        if self.adversary.is_due(step):
            self.adversary.review(self.view(batches[self.reads[-1]]), step)
