"""The one attack loop: projected gradient ascent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ..hardware import chunk_size
from .threat import Threat

HUGE_SPREAD, USUAL_SPREAD = 100, 10  # of one image's logits

Logits = Callable[[Tensor], Tensor]
# From logits and the matching rows of the targets to a loss for each image.
Objective = Callable[[Tensor, Tensor], Tensor]
# From candidate images and their targets to which of them need no more steps.
Settled = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Ascent:
    threat: Threat
    steps: int
    step_size: float
    start: Literal["clean", "uniform", "gaussian"]
    noise: float = 0.001  # the spread of a gaussian start


def _rivals(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return logits.scatter(1, labels[:, None], -torch.inf), logits.gather(1, labels[:, None]).squeeze(1)


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy is softplus of this, so their gradients have the same signs; this one never saturates."""
    others, own = _rivals(logits, labels)
    return others.logsumexp(1) - own


def tempered_log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Hugely scaled logits would show the attack one rival class at a time, so they are scaled back first."""
    spread = (logits.amax(1, keepdim=True) - logits.amin(1, keepdim=True)).detach()
    return log_odds_against(logits / torch.where(spread > HUGE_SPREAD, spread / USUAL_SPREAD, 1), labels)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Carlini and Wagner's loss: how far the best other class leads."""
    others, own = _rivals(logits, labels)
    return others.amax(1) - own


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Against class probabilities. Its gradient is also that of KL(targets ‖ prediction)."""
    return F.cross_entropy(logits, targets, reduction="none")


def chunk_for(model: Logits, images: Tensor) -> int:
    return chunk_size(images, getattr(model, "activations", 0))


def input_gradient(model: Logits, objective: Objective, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient, zero where the model passes none, and the logits."""
    with torch.enable_grad():
        leaf = images.detach().requires_grad_()
        logits = model(leaf.clone())  # a model may work in place on its input
        loss = objective(logits, targets).sum()
        if not loss.requires_grad:
            return torch.zeros_like(images), logits
        (gradient,) = torch.autograd.grad(loss, leaf, materialize_grads=True)
    return gradient, logits.detach()


def ascend(
    model: Logits, objective: Objective, images: Tensor, targets: Tensor, ascent: Ascent, settled: Settled | None = None
) -> Tensor:
    """With `settled`, targets are labels, and an image stops once the model errs on it and `settled` agrees."""
    threat, current = ascent.threat, images.clone()
    if ascent.start == "uniform":
        current.add_(threat.random_offsets(images))
    elif ascent.start == "gaussian":
        current.add_(torch.randn_like(images), alpha=ascent.noise)
    threat.project_(current, images)

    result, size = current, chunk_for(model, images)
    rows = torch.arange(len(images), device=images.device)
    for _ in range(ascent.steps):
        done = []
        for chunk, target, clean in zip(*(part.split(size) for part in (current, targets, images)), strict=True):
            gradient, logits = input_gradient(model, objective, chunk, target)
            if settled:
                fooled = logits.argmax(1) != target
                if fooled.any():
                    fooled[fooled.clone()] = settled(chunk[fooled], target[fooled])
                    gradient[fooled] = 0
                done.append(fooled)
            threat.project_(chunk.add_(threat.steepest(gradient, chunk), alpha=ascent.step_size), clean)
        if done and (finished := torch.cat(done)).any():
            result[rows[finished]] = current[finished]
            current, targets, images, rows = (part[~finished] for part in (current, targets, images, rows))
            if not len(rows):
                break
    return result if current is result else result.index_copy_(0, rows, current)
