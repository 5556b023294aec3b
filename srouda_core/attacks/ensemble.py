"""AutoAttack and its gradient-free member, through pyautoattack."""

from typing import Any

import torch
from torch import Tensor

from ..hardware import chunk_size, seeded
from .ascent import Logits
from .threat import Threat

STANDARD_TARGETS = 9
TARGETED_DLR_CLASSES = 4  # that loss reads the four largest logits


def _members(model: Logits, images: Tensor, threat: Threat, seed: int) -> Any:
    from pyautoattack import AutoAttack

    def logits(batch: Tensor) -> Tensor:
        scores = torch.cat([model(chunk.clone()) for chunk in batch.split(chunk_size(batch))])
        passes_no_gradient = torch.is_grad_enabled() and batch.requires_grad and not scores.requires_grad
        return scores + 0 * batch.sum() if passes_no_gradient else scores

    return AutoAttack(logits, norm=threat.norm.capitalize(), eps=threat.eps, seed=seed, device=images.device)


def _seed() -> int:
    return int(torch.randint(2**31, ()))


def autoattack(model: Logits, images: Tensor, labels: Tensor, threat: Threat, classes: int, only_apgd: bool) -> Tensor:
    """The standard ensemble in its order. Each member attacks the images that withstood the earlier ones."""
    seed = _seed()
    ensemble = _members(model, images, threat, seed)
    ensemble.apgd_targeted.n_target_classes = ensemble.fab.n_target_classes = min(STANDARD_TARGETS, classes - 1)
    ensemble.fab.targeted = True
    members = [ensemble.apgd, ensemble.apgd_targeted, *([] if only_apgd else [ensemble.fab, ensemble.square])]
    if classes < TARGETED_DLR_CLASSES:
        members.remove(ensemble.apgd_targeted)
    adversarial = images.clone()
    with seeded(seed, images.device), torch.no_grad():  # the members reseed the global generator
        for member in members:
            robust = ensemble.model(adversarial).argmax(1) == labels
            if robust.any():
                found = member.perturb(images[robust], labels[robust]).detach()
                adversarial[robust] = threat.project_(found, images[robust])
    return adversarial


def square(model: Logits, images: Tensor, labels: Tensor, threat: Threat, queries: int) -> Tensor:
    """Random search that needs no gradient."""
    seed = _seed()
    member = _members(model, images, threat, seed).square
    member.n_queries, member.rescale_schedule = queries, True
    with seeded(seed, images.device), torch.no_grad():
        adversarial: Tensor = member.perturb(images, labels)
    return adversarial
