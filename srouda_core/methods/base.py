"""What a method declares, and what the training loop hands it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ..config.schema import Optimiser, Settings
from ..data.prepared import TrainingData
from ..data.shards import Batch, ImageSet
from ..models.classifier import Classifier
from .views import Views

Losses = dict[str, Tensor]
Batches = Mapping[str, Batch]


class Stream(NamedTuple):
    images: ImageSet
    batch: int
    weights: Tensor | None = None  # how often each image is drawn, relative to the others


def class_weighted(images: ImageSet, batch: int, shares: Tensor) -> Stream:
    """A stream of labelled images in which the classes come in these shares."""
    assert images.labels is not None
    emphasis = images.emphasis
    return Stream(images, batch, shares[images.labels] * emphasis / images.labels.bincount(emphasis)[images.labels])


class Trainable(NamedTuple):
    """Modules that one optimiser moves. A parameter below a `backbone` moves at `backbone_lr` times the rate."""

    settings: Optimiser
    modules: Iterable[nn.Module]


class Step(Protocol):
    index: int
    steps: int
    progress: Tensor  # one number on the device, from 0 at the first step towards 1

    def descend(self, optimiser: str, losses: Losses) -> None:
        """Takes one step of the named optimiser on the sum of the losses, and logs each."""

    def average(self, value: Tensor) -> Tensor:
        """The mean over all processes."""

    def note(self, text: str) -> None:
        """Tells the user, and keeps the text for the report."""


@dataclass(frozen=True)
class Setup:
    settings: Settings
    data: TrainingData
    model: Classifier  # the one to train
    teacher: Views
    robust: Classifier | None = None
    strangeness: Tensor | None = None  # of the first target images


class Method(nn.Module):
    """Keeps all its state in `state_dict`, and draws random numbers from torch's global generator only."""

    streams: dict[str, Stream]

    def trainables(self) -> dict[str, Trainable]:
        raise NotImplementedError

    def update(self, batches: Batches, step: Step) -> None:
        """One training step. It must not make the host wait for the device."""
        raise NotImplementedError

    def review(self, batches: Batches, step: Step) -> None:
        """Runs before each step; the place for occasional work that reads values back from the device."""


def method_class(entry: str) -> Any:
    module, name = entry.split(":")
    return getattr(import_module(f".{module}", __package__), name)
