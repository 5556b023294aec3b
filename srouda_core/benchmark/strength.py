"""Our attacks' strength beside their likes in torchattacks and foolbox, which run in fp32."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..attacks.named import CW_STEPS, attack
from ..attacks.verdict import exact_logits
from ..data.shards import ImageSet
from ..errors import UserError
from ..evaluation.trial import of_known_classes, seeded_sample
from ..evaluation.unseen import on_unseen_images
from ..hardware import chunk_size, pick_device, seeded
from ..models.checkpoint import read_checkpoint
from ..progress import Progress
from .attacks import Peer, peers


def _likes(model: nn.Module, eps: float) -> dict[str, Peer]:
    pgd = peers(model, eps, 20)["torchattacks"]
    import foolbox
    import torchattacks

    class MarginPGD(foolbox.attacks.LinfPGD):  # type: ignore[misc]
        """Neither peer has CW∞, so this is foolbox's PGD on the margin loss."""

        def get_loss_fn(self, wrapped: Any, labels: Any) -> Any:
            def loss(images: Any) -> Any:
                logits = wrapped(images)
                own = logits.onehot_like(labels)
                return ((logits - 1e9 * own).max(axis=1) - (logits * own).sum(axis=1)).sum()

            return loss

    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=next(model.parameters()).device)
    margin = MarginPGD(rel_stepsize=0.25, steps=CW_STEPS)
    return {
        "fgsm": torchattacks.FGSM(model, eps),
        "pgd20": pgd,
        "cw": lambda images, labels: margin.run(wrapped, images, labels, epsilon=eps),
    }


def _rows(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Iterator[dict[str, Any]]:
    """The accuracy that each attack leaves; lower is stronger."""
    right = exact_logits(model, images).argmax(1) == labels
    batches = list(zip(*(part[right].split(chunk_size(images)) for part in (images, labels)), strict=True))

    def accuracy(perturb: Peer) -> float:
        # One seed for all, so that the luck of the random starts does not pass for a difference in strength.
        with seeded(0, images.device):
            adversarial = torch.cat([perturb(*batch) for batch in batches])
        return int((exact_logits(model, adversarial).argmax(1) == labels[right]).sum()) / len(images)

    for name, peer in _likes(model, eps).items():
        ours, clean = accuracy(partial(attack, model, name=name, eps=eps)), int(right.sum()) / len(images)
        yield {"attack": name, "eps": eps, "n": len(images), "clean": clean, "ours": ours, "peer": accuracy(peer)}


def labelled_sample(file: Path, target: str, limit: int, progress: Progress) -> tuple[nn.Module, Tensor, Tensor]:
    """A checkpoint's model, as the peers want it, and seeded test images with their labels."""
    checkpoint, device = read_checkpoint(file), pick_device()

    def sample(images: ImageSet) -> tuple[Tensor, Tensor]:
        batch = images.batch(of_known_classes(images, seeded_sample(images, limit, 0)), device)
        if batch.labels is None:
            raise UserError(f"--target: {target} has no labels. Name images in class folders.")
        return batch.images, batch.labels

    return checkpoint.model.to(device).requires_grad_(False), *on_unseen_images([checkpoint], target, sample, progress)


def strength_rows(
    file: Path, target: str, budgets: Sequence[float], limit: int, progress: Progress
) -> list[dict[str, Any]]:
    model, images, labels = labelled_sample(file, target, limit, progress)
    return [row for eps in budgets for row in _rows(model, images, labels, eps)]
