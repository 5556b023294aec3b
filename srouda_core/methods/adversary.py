"""The attack inside training, and the watch on its collapse."""

import torch
from torch import Tensor, nn

from ..attacks.ascent import Ascent, Objective, ascend, log_odds_against
from ..config.schema import Settings
from ..hardware import pick_precision
from ..models.classifier import Classifier, evaluating
from ..models.frozen import Frozen
from .base import Step

REVIEW_EVERY = 100
SETTLING_STEPS = 200  # until then a network that is not yet robust looks collapsed, and mends by itself
REVIEW_STEPS = 7
# Collapsed: a longer attack breaks most of what stands against the training attack, and that is many images.
COLLAPSE_GAP, COLLAPSE_RATIO = 0.25, 0.5
WIDEN_EVERY = 10
WIDEN_GAIN = 0.15  # in eps, for each whole batch that stands beyond the wanted share
WIDEST = 3  # times eps


class LiveAttack:
    """Attacks the model as it is now, in eval mode, behind its pooling."""

    def __init__(self, model: Classifier, precision: str) -> None:
        self.network, device = model.network, model.network.mean.device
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

    eps: Tensor

    def __init__(self, model: Classifier, settings: Settings) -> None:
        super().__init__()
        self.settings, self.steps = settings.self_train, settings.self_train.attack_steps
        self.asked_eps = settings.eps
        self.widen_above = 1 if self.settings.widen_above is None else self.settings.widen_above
        self.least_eps = min(settings.eps + self.settings.eps_margin, WIDEST * settings.eps)
        self.register_buffer("eps", torch.tensor(self.least_eps, device=model.network.mean.device))
        self.attack = LiveAttack(model, settings.precision)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.steps)

    def set_extra_state(self, state: Tensor) -> None:
        self.steps = int(state)

    def ascent(self, progress: Tensor, steps: int) -> Ascent:
        eps = self.eps * ((progress / self.settings.eps_warmup).clamp(max=1) if self.settings.eps_warmup else 1)
        step_size = eps * min(1.25, max(0.25, 2 / steps))
        return Ascent(
            eps=eps, steps=steps, step_size=step_size, start="uniform" if self.settings.random_start else "clean"
        )

    def forward(self, images: Tensor, targets: Tensor, step: Step, objective: Objective = log_odds_against) -> Tensor:
        adversarial = self.attack(images, targets, self.ascent(step.progress, self.steps), objective)
        if self.widen_above < 1 and step.index % WIDEN_EVERY == 0:
            self._widen(adversarial, targets if targets.dim() == 1 else targets.argmax(1), step)
        return adversarial

    def _standing(self, adversarial: Tensor, labels: Tensor, step: Step) -> Tensor:
        return step.average((self.attack.logits(adversarial).argmax(1) == labels).float().mean())

    def _widen(self, adversarial: Tensor, labels: Tensor, step: Step) -> None:
        """Few images are soon learnt by heart at eps, and unseen ones then fall. A wider ball goes on teaching."""
        change = WIDEN_GAIN * self.asked_eps * (self._standing(adversarial, labels, step) - self.widen_above)
        self.eps.add_(change * (step.progress >= self.settings.eps_warmup)).clamp_(
            self.least_eps, WIDEST * self.asked_eps
        )

    def is_due(self, step: Step) -> bool:
        return (
            self.steps < REVIEW_STEPS and step.index > SETTLING_STEPS and step.index % REVIEW_EVERY == REVIEW_EVERY - 1
        )

    def review(self, images: Tensor, step: Step) -> None:
        """A model can learn to beat a short attack alone. A longer one undoes that, so training moves to it."""
        labels = self.attack.logits(images).argmax(1)

        def standing(steps: int) -> float:
            adversarial = self.attack(images, labels, self.ascent(step.progress, steps), log_odds_against)
            return float(self._standing(adversarial, labels, step))

        short, long = standing(self.steps), standing(REVIEW_STEPS)
        if short - long > COLLAPSE_GAP and long < COLLAPSE_RATIO * short:
            before, self.steps = self.steps, min(REVIEW_STEPS, 2 * self.steps + 1)
            step.note(
                f"Step {step.index}: {short:.0%} of a batch stood against the {before}-step training attack, but "
                f"{long:.0%} against {REVIEW_STEPS} steps. Training goes on with {self.steps} steps."
            )
