"""A sign of how a teacher fares on the target that needs no target label."""

import torch
from torch import Tensor

from ..data.shards import ImageSet
from ..hardware import chunk_size
from ..methods.views import Views
from ..models.classifier import evaluating


def agreement_beyond_chance(first: Tensor, second: Tensor) -> float:
    """Cohen's κ. It is 0 for two models that give one class to everything."""
    classes = int(max(first.max(), second.max())) + 1
    counts = [answers.bincount(minlength=classes).float() for answers in (first, second)]
    chance = float(counts[0] @ counts[1]) / len(first) ** 2
    return (float((first == second).float().mean()) - chance) / max(1 - chance, 1e-6)


def teachers_agreement(views: Views, target: ImageSet, second_opinion: Tensor) -> float:
    """With another model's classes for the first target images."""
    device, chunks = (
        views.classifier.network.mean.device,
        torch.arange(len(second_opinion)).split(chunk_size(target.shards[0])),
    )
    with torch.no_grad(), evaluating(views.net):
        answers = torch.cat([views.net(views.target(target.batch(chunk, device))) for chunk in chunks]).argmax(1)
    return agreement_beyond_chance(answers.cpu(), second_opinion)
