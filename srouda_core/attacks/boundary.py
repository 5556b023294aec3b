"""Targeted FAB (Croce and Hein 2020): walks along the boundary to one class, towards its point nearest to the image.

pyautoattack's sorts every image twice a step to project it, which costs more than the model does.
"""

import torch
from torch import Tensor

from .ascent import Logits, Settled, input_gradient
from .threat import TINY, Threat

STEPS = 100
MOST_BIAS, OVERSHOOT, BACK = 0.1, 1.05, 0.9  # α, η and β
NEWTON_STEPS, CLOSE_ENOUGH = 30, 1e-4
NEARLY = 1.03  # bf16 misplaces the boundary a little, so a point this far beyond ε is tried at ε


def onto_plane(points: Tensor, slope: Tensor, rise: Tensor, threat: Threat) -> Tensor:
    """The shortest steps within [0, 1] that change ⟨slope, point⟩ by `rise` or, where none can, come nearest."""
    slope, within = slope * rise.sign(), tuple(range(1, points.dim()))
    direction = threat.steepest(slope, points)
    room, weights, pace = (direction.sign().relu_() - points).abs_(), slope.abs(), direction.abs()
    rates, wanted = weights * pace, rise.abs()
    length = wanted / rates.sum(within, keepdim=True).clamp(min=TINY)
    # What a step gains is concave and piecewise linear in its length, so Newton's method climbs to the exact root.
    for _ in range(NEWTON_STEPS):
        step = torch.minimum(length * pace, room)
        rate = (rates * (room - step).sign_()).sum(within, keepdim=True)
        missing = (wanted - (weights * step).sum(within, keepdim=True)) * rate.sign()
        if (missing <= CLOSE_ENOUGH * wanted).all():
            break
        length += missing / rate.clamp(min=TINY)
    return step.copysign_(direction)


def _lead(logits: Tensor, pairs: Tensor) -> Tensor:
    return logits.gather(1, pairs).diff().squeeze(1)


def fab(model: Logits, images: Tensor, labels: Tensor, rivals: Tensor, threat: Threat, fooled: Settled) -> Tensor:
    """An image stops at the first point within the ball that `fooled` confirms, and else comes back as it was."""
    result, current, rows = images.clone(), images, torch.arange(len(images), device=images.device)
    pairs = torch.stack([labels, rivals], 1)
    for _ in range(STEPS):
        slope, logits = input_gradient(model, _lead, current, pairs)
        slope, within = slope.contiguous().nan_to_num_(0, 0, 0), tuple(range(1, images.dim()))
        lead = _lead(logits, pairs).view(-1, *[1] * len(within))
        from_here = onto_plane(current, slope, -lead, threat)
        from_image = onto_plane(images, slope, (slope * (current - images)).sum(within, keepdim=True) - lead, threat)
        near, far = (threat.length(step).clamp(min=1e-8) for step in (from_here, from_image))
        bias = (near / (near + far)).clamp(max=MOST_BIAS)
        current = current.add(from_here, alpha=OVERSHOOT).lerp_(images.add(from_image, alpha=OVERSHOOT), bias)
        offsets = current.clamp_(0, 1) - images
        with torch.no_grad():
            beyond = model(current.clone()).argmax(1) != pairs[:, 0]
        distance = threat.length(offsets)
        done = beyond & (distance.flatten() <= NEARLY * threat.eps)
        if done.any():
            stretched = threat.project_(images + offsets * (threat.eps / distance.clamp(min=TINY)), images)
            tried, done = done, torch.zeros_like(done)
            for candidates in (threat.project_(current.clone(), images), stretched):
                if (left := tried & ~done).any():
                    left[left.clone()] = fooled(candidates[left], pairs[left, 0])
                    result[rows[left]], done = candidates[left], done | left
        current = current.addcmul_(offsets, beyond.view_as(lead).to(offsets.dtype), value=BACK - 1)
        if done.any():
            current, images, pairs, rows = (part[~done] for part in (current, images, pairs, rows))
            if not len(rows):
                break
    return result
