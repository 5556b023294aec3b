"""Sets up domain generalisation on mnistcolor10 for the one loop."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from ..config.schema import Generalisation
from ..data.named import DIGITS, coloured_digits
from ..data.shards import ImageSet
from ..hardware import pick_device, seeded
from ..methods.generalisation.diva import LATENT
from ..methods.generalisation.trainers import DomainGeneralisation
from ..models.backbones import check_backbone
from ..models.classifier import Architecture, Classifier
from ..progress import Progress
from .loop import Loop

SHAPE = (3, 28, 28)


def coloured_set(domains: Sequence[int], unseen_digits: bool = False) -> ImageSet:
    """The same 600 digits in each domain's colours, or 1,000 others."""
    parts = [coloured_digits(domain)[unseen_digits] for domain in domains]
    images, labels = (torch.cat([torch.tensor(array) for array in arrays]) for arrays in zip(*parts, strict=True))
    return ImageSet.of(images, labels, torch.arange(len(domains)).repeat_interleave(len(parts[0][1])))


def generalisation_loop(
    settings: Generalisation, precision: str, state_file: Path | None, progress: Progress
) -> tuple[Classifier, Loop]:
    check_backbone(settings.nname, "--nname")
    check_backbone(settings.nname_dom, "--nname_dom")
    images, device = coloured_set(settings.training_domains), pick_device()
    with seeded(settings.seed, device):
        architecture = Architecture(settings.nname, SHAPE[1], LATENT if settings.model == "diva" else 0, DIGITS, SHAPE)
        model = Classifier(architecture, "pretrained").to(device)
        method = DomainGeneralisation(model, images, settings, precision)
    steps = settings.epos * math.ceil(len(images) / settings.bs)
    return model, Loop("train", method, steps, settings.seed, precision, state_file, progress)
