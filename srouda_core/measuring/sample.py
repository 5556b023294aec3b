"""The few hundred images that the measurements look at."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.prepared import TrainingData
from ..data.shards import ImageSet
from ..hardware import pick_device

SOURCE_IMAGES, FEWEST_A_CLASS, MOST_CLASSES = 500, 12, 125
TARGET_IMAGES = 300
LARGEST_SIDE = 112


class Sample(NamedTuple):
    source: Tensor
    labels: Tensor
    target: Tensor  # the first images


def resized(images: Tensor, side: int) -> Tensor:
    return images if images.shape[-1] == side else F.interpolate(images, side, mode="bilinear", antialias=True)


def places_in_class(labels: Tensor) -> Tensor:
    """For each image, how many of its class come before it."""
    order = labels.argsort(stable=True)
    places = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels[order], labels[order])
    return places[order.argsort()]


def read(images: ImageSet, indices: Tensor, largest_side: int = LARGEST_SIDE) -> Tensor:
    parts = (images.batch(part, pick_device()).images for part in indices.split(64))
    return torch.cat([resized(part, min(largest_side, part.shape[-1])) for part in parts])


def first_of_each_class(data: TrainingData, total: int) -> Tensor:
    """Indices into the source, whose order is random. Beyond MOST_CLASSES, the largest classes stand for all."""
    assert data.source.labels is not None
    classes = data.class_sizes.argsort(descending=True, stable=True)[:MOST_CLASSES]
    early = places_in_class(data.source.labels) < max(FEWEST_A_CLASS, total // len(classes))
    return (early & torch.isin(data.source.labels, classes)).nonzero().flatten()


def sample_of(data: TrainingData) -> Sample:
    assert data.source.labels is not None
    indices, first = first_of_each_class(data, SOURCE_IMAGES), torch.arange(min(len(data.target), TARGET_IMAGES))
    return Sample(read(data.source, indices), data.source.labels[indices].to(pick_device()), read(data.target, first))
