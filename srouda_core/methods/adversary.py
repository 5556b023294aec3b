"""The attack inside training, and the guard against catastrophic overfitting to it."""

from typing import Literal

import torch
from torch import Tensor, nn

from ..attacks.ascent import Ascent, Objective, ascend, log_odds_against
from ..attacks.threat import Threat
from ..config.schema import Settings
from ..hardware import pick_precision
from ..models.classifier import Classifier, evaluating
from ..models.frozen import Frozen
from .base import Step

REVIEW_EVERY = 100
SETTLING_STEPS = 200  # until then a network that is not yet robust looks overfitted, and mends by itself
REVIEW_STEPS = 7
# Overfitted: a longer attack breaks most of the images that the training attack leaves, and those are many.
OVERFITTING_GAP, OVERFITTING_RATIO = 0.25, 0.5
WIDEST = 3  # times eps


class LiveAttack:
    """Attacks the model as it is now, in eval mode, behind its pooling."""

    def __init__(self, model: Classifier, precision: str, network: nn.Module | None = None) -> None:
        """`network` stands in for the model's own, where a loss needs more than the logits."""
        self.network, device = network or model.network, model.network.mean.device
        probe = model.pool(torch.rand(2, *model.input_shape, device=device))
        self.frozen = Frozen(self.network, pick_precision(device, precision), probe)

    def __call__(self, images: Tensor, targets: Tensor, ascent: Ascent, objective: Objective) -> Tensor:
        self.frozen.refresh()
        with evaluating(self.network):
            return ascend(self.frozen, objective, images, targets, ascent)

    def logits(self, images: Tensor) -> Tensor:
        self.frozen.refresh()
        with torch.no_grad(), evaluating(self.network):
            return self.frozen(images)


class Adversary(nn.Module):
    """Chooses the budget and the steps of each training attack."""

    def __init__(self, model: Classifier, settings: Settings) -> None:
        super().__init__()
        self.settings, self.steps = settings.self_train, settings.self_train.attack_steps
        threat = Threat(min(settings.eps + self.settings.eps_margin, WIDEST * settings.eps), settings.norm)
        self.threat = threat.pooled(model.input_shape[1], min(model.input_shape[1], model.architecture.resolution))
        self.attack = LiveAttack(model, settings.precision)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.steps)

    def set_extra_state(self, state: Tensor) -> None:
        self.steps = int(state)

    def ascent(self, step: Step, steps: int) -> Ascent:
        warm_up = self.settings.eps_warmup * step.steps
        share = step.index / warm_up if step.index < warm_up else 1
        threat = self.threat.at(self.threat.eps * share)
        start: Literal["uniform", "clean"] = "uniform" if self.settings.random_start else "clean"
        return Ascent(threat, steps, threat.eps * min(1.25, max(0.25, 2 / steps)), start)

    def forward(
        self,
        images: Tensor,
        targets: Tensor,
        step: Step,
        objective: Objective = log_odds_against,
        attack: LiveAttack | None = None,
    ) -> Tensor:
        return (attack or self.attack)(images, targets, self.ascent(step, self.steps), objective)

    def is_due(self, step: Step) -> bool:
        return self.steps < REVIEW_STEPS and step.index > SETTLING_STEPS and (step.index + 1) % REVIEW_EVERY == 0

    def review(self, images: Tensor, step: Step) -> None:
        """A model can learn to beat a short attack alone. A longer one undoes that, so training moves to it."""
        labels = self.attack.logits(images).argmax(1)

        def robust_share(steps: int) -> float:
            adversarial = self.attack(images, labels, self.ascent(step, steps), log_odds_against)
            return float(step.average((self.attack.logits(adversarial).argmax(1) == labels).float().mean()))

        short, long = robust_share(self.steps), robust_share(REVIEW_STEPS)
        if short - long > OVERFITTING_GAP and long < OVERFITTING_RATIO * short:
            before, self.steps = self.steps, min(REVIEW_STEPS, 2 * self.steps + 1)
            step.note(
                f"Catastrophic overfitting at step {step.index}: {short:.0%} of a batch is robust to {before} attack "
                f"step(s), but {long:.0%} to {REVIEW_STEPS}. Training goes on with {self.steps} steps."
            )
