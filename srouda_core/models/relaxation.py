"""Linear bounds, carried back from the logits through the intervals (CROWN-IBP, Zhang et al. 2020).

Each rule takes weights on a layer's outputs, and gives weights on its inputs and a constant for each row. Measured from
the intervals' centres, the weighted outputs are never less than the weighted inputs plus that constant.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

type Rule = Callable[[Tensor], tuple[Tensor, Tensor | float]]


class Link(NamedTuple):
    """From a layer's outputs back to its inputs."""

    rule: Rule
    radius: Tensor  # of the inputs
    before: Link | None


def _by_row(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1)


def through_reshape(shape: torch.Size, weights: Tensor) -> tuple[Tensor, float]:
    return weights.reshape(shape), 0


def through_weights(
    layer: Callable[[Tensor, Tensor], Tensor], weight: Tensor, inner: Tensor, outer: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """What the outputs' radius, `outer`, has beyond that of the inputs is the layer's own rounding."""
    with torch.enable_grad():
        leaf = torch.zeros_like(inner, requires_grad=True)
        (pulled,) = torch.autograd.grad(layer(leaf, weight.detach()), leaf, weights)
    return pulled, -_by_row(weights.abs() * (outer - layer(inner, weight.abs())).clamp(min=0))


def through_relu(centre: Tensor, radius: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """An undecided unit lies above 0 and above its input, and below the chord."""
    low, high = centre - radius, centre + radius
    chord = ((high.relu() - low.relu()) / (2 * radius)).nan_to_num(0).clamp(0, 1)
    slope = torch.where(weights >= 0, (centre > 0).to(centre.dtype), chord)
    at_centre = torch.where(weights >= 0, centre.relu(), (high.relu() + low.relu()) / 2)
    return weights * slope, _by_row(weights * (at_centre - (high.relu() + low.relu()) / 2))


def lowest(weights: Tensor, radius: Tensor, link: Link | None) -> Tensor:
    """For each row, the least of the weighted values, measured from their centres: the best bound of any depth."""
    best, constant = -_by_row(weights.abs() * radius), weights.new_zeros(len(weights))
    while link:
        weights, added = link.rule(weights)
        constant = constant + added
        best, link = best.fmax(constant - _by_row(weights.abs() * link.radius)), link.before
    return best
