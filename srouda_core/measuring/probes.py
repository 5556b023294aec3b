"""Cheap stand-ins for the two kinds of teacher. They learn from the source alone, in seconds."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..config.schema import Settings
from ..data.prepared import TrainingData
from ..data.shards import ImageSet
from ..hardware import pick_precision
from ..methods.base import Setup
from ..methods.teachers.erm import ERM
from ..methods.views import PixelViews
from ..models.classifier import Architecture, Classifier
from ..models.frozen import Frozen
from ..training.building import FROM_SCRATCH
from ..training.loop import Loop
from ..training.signs import agreement_beyond_chance
from .invariances import Embed
from .sample import Sample, first_of_each_class, places_in_class, read, resized

STEPS, IMAGES = 200, 3000
RIDGE = 0.1


class Probe(NamedTuple):
    """Of a pair of models, each of which learnt from half of the source images."""

    accuracy: float  # on the other half
    agreement: float  # Cohen's κ between the two, on the target
    answers: Tensor  # of both together, on the target

    def __str__(self) -> str:
        return f"{self.accuracy:.0%} on held-out source images and κ = {self.agreement:.2f} on the target"

    @property
    def score(self) -> float:
        return self.accuracy * self.agreement

    def agreement_with(self, other: Probe) -> float:
        return agreement_beyond_chance(self.answers, other.answers)

    @classmethod
    def of(cls, held_out: list[Tensor], on_target: list[Tensor]) -> Probe:
        agreement = agreement_beyond_chance(*(scores.argmax(1) for scores in on_target))
        return cls(float(torch.cat(held_out).float().mean()), agreement, torch.stack(on_target).sum(0).argmax(1).cpu())


def small_probe(sample: Sample, data: TrainingData, settings: Settings) -> Probe:
    """The small network, with the augmentation of `settings`."""
    assert data.source.labels is not None
    indices, side = first_of_each_class(data, IMAGES), min(settings.model.resolution, data.input_shape[1])
    images, labels = read(data.source, indices, side), data.source.labels[indices]
    architecture = Architecture("convnet", side, 0, tuple(data.classes), (data.input_shape[0], side, side))
    pretrain = settings.pretrain.model_copy(update=FROM_SCRATCH)
    held_out, on_target = [], []
    for half in range(2):
        own = (places_in_class(labels) % 2 == half) | (labels.bincount()[labels] == 1)
        source, model = ImageSet.of((images[own] * 255).round().byte().cpu(), labels[own]), Classifier(architecture)
        setup = Setup(
            settings.model_copy(update={"pretrain": pretrain}),
            replace(data, source=source),
            model,
            PixelViews(model, pretrain),
        )
        Loop("probe", ERM(setup), STEPS, half, settings.precision).run()
        with torch.no_grad():
            held_out.append(model.eval()(images[~own]).argmax(1).cpu() == labels[~own])
            on_target.append(model(resized(sample.target, side)).softmax(1))
    return Probe.of(held_out, on_target)


def embedder(model: Classifier, precision: str) -> Embed:
    """Unit features of a pretrained model, at about the size of the images that it is given."""
    network, device = model.eval().network, model.network.mean.device
    backbone = Frozen(
        network.backbone,
        pick_precision(device, precision),
        network.normalise(model.pool(torch.rand(2, *model.input_shape, device=device))),
    )

    @torch.no_grad()
    def embed(images: Tensor) -> Tensor:
        parts = (
            network.normalise(resized(part, min(model.architecture.resolution, model.input_shape[1])))
            for part in images.split(32)
        )
        return F.normalize(torch.cat([backbone(part) for part in parts]))

    return embed


def pretrained_probe(sample: Sample, embed: Embed) -> Probe:
    """Ridge regression on frozen features."""
    source, target = (features - features.mean(0) for features in map(embed, (sample.source, sample.target)))
    wanted, held_out, on_target = F.one_hot(sample.labels).float(), [], []
    for half in range(2):
        own = places_in_class(sample.labels) % 2 == half
        kernel = source[own] @ source[own].T + RIDGE * torch.eye(int(own.sum()), device=source.device)
        weights = source[own].T @ torch.linalg.solve(kernel, wanted[own])
        held_out.append((source[~own] @ weights).argmax(1) == sample.labels[~own])
        on_target.append(target @ weights)
    return Probe.of(held_out, on_target)
