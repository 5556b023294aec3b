"""FGSM, PGD-N and CW∞ as settings of the one loop, and AutoAttack beside them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..config.names import check_attack, parse_eps
from ..errors import UserError
from ..hardware import full_precision, pick_precision
from ..models.classifier import evaluating
from ..models.frozen import Frozen
from .ascent import Ascent, ascend, margin, tempered_log_odds
from .ensemble import autoattack
from .threat import Threat
from .verdict import exact_logits

CW_STEPS = 30
# bf16 resolves bright pixels to 1/256, which would blur the search within a smaller ball.
SMALLEST_BF16_EPS = 2 / 255


class Attacker:
    """Attacks one model any number of times. Use it inside `evaluating(model)`."""

    def __init__(self, model: nn.Module, precision: str = "auto", step: float = 0.25) -> None:
        self.model, self.precision, self.step = model, precision, step
        self._frozen: dict[torch.dtype, Frozen] = {}

    def frozen(self, images: Tensor, exact: bool = False) -> Frozen:
        precision = torch.float32 if exact else pick_precision(images.device, self.precision)
        if precision not in self._frozen:
            self._frozen[precision] = Frozen(self.model, precision, images[:1])
        return self._frozen[precision]

    def _fooled(self, images: Tensor, labels: Tensor) -> Tensor:
        return exact_logits(self.model, images).argmax(1) != labels

    def __call__(
        self,
        name: str,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        restarts: int = 1,
        stop_early: bool = True,
    ) -> Tensor:
        if not threat.eps or not len(images):
            return images.clone()
        if name in ("apgd", "autoattack"):
            # FAB and Square compare margins that are smaller than bf16's rounding.
            exact = self.frozen(images, exact=True)
            with full_precision(images.device), _without_weight_gradients(self.model):
                classes = exact(images[:1].clone()).shape[1]
                return autoattack(exact, images, labels, threat, classes, only_apgd=name == "apgd")
        if name == "fgsm":
            ascent, restarts, stop_early = Ascent(threat, 1, threat.eps, "clean"), 1, False
        else:
            steps = CW_STEPS if name == "cw" else int(name.removeprefix("pgd"))
            ascent = Ascent(threat, steps, self.step * threat.eps, "uniform")
        frozen = self.frozen(images, exact=threat.eps < SMALLEST_BF16_EPS)
        objective, settled = margin if name == "cw" else tempered_log_odds, self._fooled if stop_early else None
        adversarial = ascend(frozen, objective, images, labels, ascent, settled)
        for _ in range(restarts - 1):
            robust = ~self._fooled(adversarial, labels)
            if robust.any():
                adversarial[robust] = ascend(frozen, objective, images[robust], labels[robust], ascent, settled)
        return adversarial


@contextmanager
def _without_weight_gradients(model: nn.Module) -> Iterator[None]:
    """pyautoattack calls `backward`, which would fill `.grad`."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def attack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    name: str = "pgd20",
    eps: float | str = 8 / 255,
    *,
    step: float = 0.25,
    restarts: int = 1,
    stop_early: bool = True,
    precision: str = "auto",
) -> Tensor:
    """Images within `eps` of `images` in L∞, and in [0, 1], on which `model` errs if the attack can make it.

    `name` is fgsm, pgdN, cw (the margin loss under L∞ PGD), apgd or autoattack. `step` is a share of `eps`.
    An image stops at the first step that fools the model, unless `stop_early` is off. `precision` is that of
    the search: auto, bf16 or fp32. The model's weights, buffers, mode and gradients stay as they were.
    """
    check_attack(name)
    if not images.is_floating_point() or (len(images) and not 0 <= images.min() <= images.max() <= 1):
        raise UserError("images must be floats in [0, 1]. Divide by 255, and normalise inside the model.")
    if labels.shape != images.shape[:1] or labels.is_floating_point():
        raise UserError(f"labels must be one class index for each of the {len(images)} images.")
    if precision not in ("auto", "bf16", "fp32") or step <= 0 or restarts < 1:
        raise UserError("precision must be auto, bf16 or fp32, step above 0, and restarts at least 1.")
    with torch.inference_mode(False), evaluating(model):
        images, labels = images.detach().clone(), labels.to(images.device, torch.int64, copy=True)
        return Attacker(model, precision, step)(name, images, labels, Threat(parse_eps(eps)), restarts, stop_early)
