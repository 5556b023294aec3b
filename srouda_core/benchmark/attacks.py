"""`srouda_core.attack` beside torchattacks and foolbox."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..attacks.ascent import input_gradient, margin
from ..attacks.named import attack
from ..errors import UserError
from ..hardware import pick_device
from ..models.classifier import Architecture, Classifier
from .timing import OURS, comparison, in_turn, operations_of, seconds_of

Peer = Callable[[Tensor, Tensor], Tensor]

EPS, STEPS = 8 / 255, 20


def peers(model: nn.Module, eps: float, steps: int, norm: str = "linf") -> dict[str, Peer]:
    """PGD with a random start and steps of ε/4, in fp32, on a model in eval mode whose weights need no gradient."""
    try:
        with warnings.catch_warnings(action="ignore"):
            import foolbox
            import torchattacks
    except ImportError as error:
        raise UserError(f"{error.name} is missing: pip install foolbox && pip install --no-deps torchattacks") from None
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=next(model.parameters()).device)
    theirs = (foolbox.attacks.LinfPGD if norm == "linf" else foolbox.attacks.L2PGD)(rel_stepsize=0.25, steps=steps)
    return {
        "torchattacks": (torchattacks.PGD if norm == "linf" else torchattacks.PGDL2)(model, eps, eps / 4, steps),
        "foolbox": lambda images, labels: theirs.run(wrapped, images, labels, epsilon=eps),
    }


def batched(peer: Peer, size: int, images: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([peer(*batch) for batch in zip(images.split(size), labels.split(size), strict=True)])


def best_batch(model: nn.Module, name: str, images: Tensor, labels: Tensor) -> int:
    short, sizes = peers(model, EPS, 1)[name], {max(1, len(images) // parts) for parts in (1, 2, 4, 8)}
    return min(sizes, key=lambda size: min(seconds_of(partial(batched, short, size, images, labels)) for _ in range(2)))


def attack_rows(rounds: int) -> Iterator[dict[str, Any]]:
    import torchvision

    def ours(backbone: str, shape: tuple[int, int, int], classes: int) -> nn.Module:
        return Classifier(Architecture(backbone, shape[1], 0, tuple(map(str, range(classes))), shape))

    device = pick_device()
    scale = 16 if device.type == "cuda" else 1
    cases = {
        "DTN at 32 px": (ours("dtn", (1, 32, 32), 10), (256 * scale, 1, 32, 32)),
        "ResNet-50 at 224 px": (ours("resnet50", (3, 224, 224), 31), (8 * scale, 3, 224, 224)),
        "torchvision's ResNet-50": (torchvision.models.resnet50(), (8 * scale, 3, 224, 224)),
    }
    for name, (model, shape) in cases.items():
        # The peers get the layout that a model has by default.
        model = model.to(device, memory_format=torch.contiguous_format).eval().requires_grad_(False)
        images = torch.rand(shape, device=device)
        labels = model(images).argmax(1)
        contenders = {
            peer: partial(batched, work, best_batch(model, peer, images, labels), images, labels)
            for peer, work in peers(model, EPS, STEPS).items()
        }
        every_step = partial(attack, model, images, labels, f"pgd{STEPS}", EPS, stop_early=False)
        operations = STEPS * operations_of(partial(input_gradient, model, margin, images, labels))
        yield comparison(f"PGD-20, {name}", in_turn({OURS: every_step, **contenders}, rounds), len(images), operations)
