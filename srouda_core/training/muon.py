"""Muon (Jordan et al. 2024): momentum with its singular values evened out, so that rare directions learn too.

torch.optim.Muon takes no convolution kernels.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..hardware import full_precision

MOMENTUM = 0.9
ROUNDS = 5
BLOCK = 128  # rows that are evened out together, as the rounds cost the cube of their number
QUINTIC = (3.4445, -4.775, 2.0315)  # takes singular values in (0, 1] to about 1 in few rounds
ADAM_SIZE = 0.2  # the root mean square of AdamW's updates, so that one rate suits both


def suits_muon(weight: Tensor) -> bool:
    """Matrices and kernels between hidden layers: neither the stem nor a depthwise kernel."""
    return weight.dim() in (2, 4) and weight.shape[1] > 3


def orthogonalised(matrices: Tensor) -> Tensor:
    """Of a stack of matrices, by Newton and Schulz's iteration.

    Each round multiplies by a polynomial of the Gram matrix, so all rounds can work on that alone, which is small.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    first, third, fifth = QUINTIC
    gram = matrices @ matrices.mT
    squared_norm = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-14
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    gram, product = gram / squared_norm, identity * squared_norm.rsqrt()
    for left in reversed(range(ROUNDS)):
        factor = gram.baddbmm(gram, gram, beta=third, alpha=fifth).add_(identity, alpha=first)
        gram, product = factor @ gram @ factor if left else gram, factor @ product
    return product @ matrices


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Sequence[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {})
        self.weight_decay = weight_decay

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    alike[weight.shape].append(weight)
            for weights in alike.values():
                self._move(weights, group["lr"])

    def _move(self, weights: list[Tensor], rate: float) -> None:
        # With its input channels last, a channels-last kernel flattens to a matrix without a copy.
        shape = weights[0].movedim(1, -1).shape
        directions = weights[0].new_empty((len(weights), *shape))
        for weight, direction in zip(weights, directions, strict=True):
            assert weight.grad is not None
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
            direction.copy_(weight.grad.lerp_(momentum, MOMENTUM).movedim(1, -1))
        with full_precision(directions.device):  # the rounds would magnify coarser rounding of the Gram matrix
            updates = orthogonalised(directions.view(-1, shape[0] if shape[0] % BLOCK else BLOCK, shape[1:].numel()))
        size, kept = rate * ADAM_SIZE * max(updates.shape[1:]) ** 0.5, 1 - rate * self.weight_decay
        for weight, update in zip(weights, updates.reshape(directions.shape), strict=True):
            weight.mul_(kept).sub_(update.movedim(-1, 1), alpha=size)
