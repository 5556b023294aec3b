"""FGSM, PGD-N and CW∞ as settings of the one loop, and AutoAttack beside them."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..config.names import USUAL_EPS, check_attack, parse_eps, parse_norm
from ..errors import UserError
from ..hardware import full_precision, pick_precision
from ..models.classifier import Classifier, evaluating
from ..models.foreign import Adapter, checked_batch, device_of, in_our_terms
from ..models.frozen import Frozen
from .ascent import Ascent, ascend, input_gradient, margin, tempered_log_odds
from .ensemble import BUDGETS, Budget, Ensemble
from .threat import Threat, rounded_towards
from .verdict import exact_logits

CW_STEPS = 30
SWEEP_STEPS = 10  # of the PGD that goes before an ensemble, and takes out the weak images at little cost
# bf16 resolves bright pixels to 1/256, which would blur the search within a smaller ball.
SMALLEST_BF16_EPS = 2 / 255
CLOSE_CALL = 8  # times the largest error that the fast logits show on a few images
PROBE_IMAGES = 4


class Attacker:
    """Attacks one model any number of times. Use it inside `evaluating(model)`.

    With `exact` off, the fast copy also gives the verdicts: for side figures of a model that is slow in fp32.
    """

    def __init__(self, model: nn.Module, precision: str = "auto", step: float = 0.25, exact: bool = True) -> None:
        self.model, self.precision, self.step, self.exact = model, precision, step, exact
        self._frozen: dict[torch.dtype, Frozen] = {}

    def frozen(self, images: Tensor, exact: bool = False) -> Frozen:
        precision = torch.float32 if exact else pick_precision(images.device, self.precision)
        if precision not in self._frozen:
            foreign = any(
                isinstance(part, Adapter) and not isinstance(part.model, Classifier) for part in self.model.modules()
            )
            self._frozen[precision] = Frozen(self.model, precision, images[:1], foreign)
        return self._frozen[precision]

    def searcher(self, images: Tensor, threat: Threat) -> Frozen:
        return self.frozen(images, exact=threat.eps / threat.diameter(images[0].numel()) < SMALLEST_BF16_EPS)

    def logits(self, images: Tensor) -> Tensor:
        return exact_logits(self.model if self.exact else self.frozen(images), images)

    def _fooled(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.logits(images).argmax(1) != labels

    def ensemble(self, budget: Budget, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        fast, probe = self.searcher(images, threat), images[:PROBE_IMAGES]
        start = self(f"pgd{SWEEP_STEPS}", images, labels, threat) if budget.apgd_steps else images.clone()
        with full_precision(images.device), torch.no_grad():
            error = (
                0.0
                if fast.precision == torch.float32
                else float((fast(probe.clone()) - self.logits(probe)).abs().max())
            )
            return Ensemble(fast, self.logits, self._fooled, threat, CLOSE_CALL * error)(budget, images, labels, start)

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
        if name in BUDGETS:
            return self.ensemble(BUDGETS[name], images, labels, threat)
        if name == "fgsm":
            ascent, restarts, stop_early = Ascent(threat, 1, threat.eps, "clean"), 1, False
        else:
            steps = CW_STEPS if name == "cw" else int(name.removeprefix("pgd"))
            ascent = Ascent(threat, steps, self.step * threat.eps, "uniform")
        objective, settled = margin if name == "cw" else tempered_log_odds, self._fooled if stop_early else None
        search = partial(ascend, self.searcher(images, threat), objective, ascent=ascent, settled=settled)
        adversarial = search(images, labels)
        for _ in range(restarts - 1):
            robust = ~self._fooled(adversarial, labels)
            if robust.any():
                adversarial[robust] = search(images[robust], labels[robust])
        return adversarial

    def blind_share(self, images: Tensor, labels: Tensor, threat: Threat) -> float:
        """The share of the images on which the search has no gradient to follow, or one with NaN."""
        start = threat.project_(images + threat.random_offsets(images), images)
        gradient = input_gradient(self.searcher(images, threat), tempered_log_odds, start, labels)[0].flatten(1)
        return float(((gradient == 0).all(1) | gradient.isnan().any(1)).float().mean())


def threat_of(eps: float | str | None, norm: str) -> Threat:
    known = parse_norm(norm)
    return Threat(USUAL_EPS[known] if eps is None else parse_eps(eps, known), known)


def check_labels(labels: Tensor, classes: int) -> None:
    if len(labels) and int(labels.max()) >= classes:
        raise UserError(f"labels go up to {int(labels.max())}, but the model has {classes} classes, counted from 0.")


def attack(
    model: nn.Module,
    images: Any,
    labels: Any,
    name: str = "pgd20",
    eps: float | str | None = None,
    *,
    norm: str = "linf",
    step: float = 0.25,
    restarts: int = 1,
    stop_early: bool = True,
    precision: str = "auto",
) -> Tensor:
    """Images within `eps` of `images` in this norm, and in [0, 1], on which `model` errs if the attack can make it.

    `name` is fgsm, pgdN, cw (the margin loss under PGD), apgd-short, apgd, square or autoattack. `eps` is 8/255 in
    linf and 0.5 in l2 unless given, and `step` is a share of it. An image stops at the first step that fools the
    model, unless `stop_early` is off. `precision` is that of the search: auto, bf16 or fp32. The model's weights,
    buffers, mode and gradients stay as they were.
    """
    check_attack(name)
    threat, (given, labels) = threat_of(eps, norm), checked_batch(images, labels)
    if precision not in ("auto", "bf16", "fp32") or step <= 0 or restarts < 1:
        raise UserError("precision must be auto, bf16 or fp32, step above 0, and restarts at least 1.")
    device, is_coarse = device_of(model, given), given.element_size() < 4
    if not len(given):
        return given.clone()
    with torch.inference_mode(False), evaluating(model):
        images = given.to(device, torch.float32 if is_coarse else given.dtype, copy=True)
        labels, (ours, classes) = labels.to(device, copy=True), in_our_terms(model, images[:2])
        check_labels(labels, classes)
        attacker = Attacker(ours, precision, step)
        # Rounding would undo an image that only just fools the model.
        adversarial = attacker(name, images, labels, threat, restarts, stop_early and not is_coarse)
        if name != "square" and attacker.blind_share(images[:2], labels[:2], threat):
            warnings.warn(
                "The model's gradient is zero or NaN, so this attack can miss weak images. Try `square`.", stacklevel=2
            )
    return rounded_towards(given, adversarial.to(given.device)) if is_coarse else adversarial.to(given.device)
