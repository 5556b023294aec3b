"""AutoAttack (Croce and Hein 2020) and its members. APGD, and Square under L2, are pyautoattack's."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import UserError
from ..hardware import quick_to_copy, seeded
from .ascent import Logits, Settled, chunk_for
from .boundary import fab
from .square import STANDARD_QUERIES, square
from .threat import Threat

type Member = Callable[[Tensor, Tensor], Tensor]  # from images and labels; an image that it cannot break stays as it is
type Targeted = Callable[[Tensor, Tensor, Tensor], Tensor]  # and the classes to aim for

QUIET = logging.Logger("pyautoattack", logging.CRITICAL)  # our own checks report zero gradients
CHUNKS_AT_ONCE = 2  # the library keeps the graph of a whole batch
SQUARE_TILES = 5  # along a side, in its start under L2; a smaller image cannot have them
TARGETED_DLR_CLASSES = 4  # that loss reads the four largest logits


class Budget(NamedTuple):
    apgd_steps: int = 0
    targets: int = 9
    fab: bool = False
    queries: int = 0


BUDGETS = {
    "autoattack": Budget(100, 9, True, STANDARD_QUERIES),
    "apgd": Budget(100),
    "apgd-short": Budget(20, 3),
    "square-short": Budget(queries=100),
    "square": Budget(queries=STANDARD_QUERIES),
}


@dataclass(frozen=True)
class Ensemble:
    fast: Logits  # in the precision of the search
    exact: Logits
    fooled: Settled  # by the model itself
    threat: Threat
    close_call: float  # a lead of one class over the next that `fast` cannot be trusted with

    def _chunked(self, images: Tensor) -> Tensor:
        return torch.cat([self.fast(chunk.clone()) for chunk in images.split(chunk_for(self.fast, images))])

    def logits(self, images: Tensor) -> Tensor:
        """Fast ones with their gradient, and exact in value wherever rounding could change the answer."""
        logits = self._chunked(images)
        if self.close_call and (close := logits.detach().topk(2).values.diff()[:, 0] > -self.close_call).any():
            with torch.no_grad():
                mended = torch.zeros_like(logits).index_put_((close,), self.exact(images[close]) - logits[close])
            logits = logits + mended
        if torch.is_grad_enabled() and images.requires_grad:  # the library fails on a model that passes no gradient
            logits = logits + 0 * images.flatten(1)[:, :1]
        return logits

    def _each_target(self, search: Targeted, targets: int, images: Tensor, labels: Tensor) -> Tensor:
        """Aims for the likeliest other classes in turn: several at once, where few images are left."""
        rivals = self._chunked(images).scatter(1, labels[:, None], -torch.inf).topk(targets).indices
        result, rows = images.clone(), torch.arange(len(images), device=images.device)
        while len(rows) and rivals.shape[1]:
            rounds = math.ceil(len(rows) * rivals.shape[1] / self._batch(images))
            now, rivals = rivals.tensor_split([math.ceil(rivals.shape[1] / rounds)], 1)
            each = rows.repeat_interleave(now.shape[1])
            found = search(images[each], labels[each], now[rows].flatten())
            fell, first = (found != images[each]).reshape(len(rows), now.shape[1], -1).any(2).max(1)
            result[rows[fell]] = found.unflatten(0, (len(rows), -1))[fell, first[fell]]
            rows = rows[~fell]
        return result

    def _square(self, queries: int, images: Tensor, labels: Tensor) -> Tensor:
        return square(self.logits, images, labels, self.threat, queries, self._batch(images))

    def _batch(self, images: Tensor) -> int:
        return quick_to_copy(images, CHUNKS_AT_ONCE * chunk_for(self.fast, images))

    def _members(self, budget: Budget, classes: int, seed: int, device: torch.device) -> Iterator[Member]:
        from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
        from pyautoattack.square import SquareAttack

        shared: dict[str, Any] = {"norm": self.threat.norm.capitalize(), "eps": self.threat.eps, "seed": seed}
        shared["device"], targets = device, min(budget.targets, classes - 1)

        def apgd_towards(images: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
            search = APGDAttack_targeted(self.logits, budget.apgd_steps, logger=QUIET, **shared)
            search.init_hyperparam(images)
            search.y_target = rivals
            _, is_robust, _, found = search.attack_single_run(images.float(), labels)
            return images.where(is_robust.view(-1, *[1] * (images.dim() - 1)), found)

        if budget.apgd_steps:
            yield APGDAttack(self.logits, budget.apgd_steps, **shared).perturb
            if classes >= TARGETED_DLR_CLASSES:
                yield partial(self._each_target, apgd_towards, targets)
        if budget.fab:
            search = partial(fab, self._chunked, threat=self.threat, fooled=self.fooled)
            yield partial(self._each_target, search, targets)
        if budget.queries and self.threat.norm == "linf":
            yield partial(self._square, budget.queries)
        elif budget.queries:
            shortened = budget.queries != STANDARD_QUERIES
            yield SquareAttack(self.logits, n_queries=budget.queries, resc_schedule=shortened, **shared).perturb

    def __call__(self, budget: Budget, images: Tensor, labels: Tensor, adversarial: Tensor) -> Tensor:
        """Each member attacks the images that withstood the earlier ones, and those that made `adversarial`."""
        if self.threat.norm == "l2" and min(images.shape[2:], default=0) < SQUARE_TILES:
            if budget == BUDGETS["square"]:
                raise UserError(f"Under L2, `square` needs images of at least {SQUARE_TILES} px. Use another attack.")
            budget = budget._replace(queries=0)
        seed, robust = int(torch.randint(2**31, ())), ~self.fooled(adversarial, labels)
        with seeded(seed, images.device), torch.no_grad():  # the members reseed the global generator
            for member in self._members(budget, self._chunked(images[:1]).shape[1], seed, images.device):
                if not robust.any():
                    break
                clean, own = images[robust].contiguous(), labels[robust]
                size = self._batch(clean)
                found = torch.cat([member(*part) for part in zip(clean.split(size), own.split(size), strict=True)])
                found = self.threat.project_(found.detach().to(clean.dtype).nan_to_num(), clean)
                if (fell := (found != clean).flatten(1).any(1)).any():
                    fell[fell.clone()] = self.fooled(found[fell], own[fell])
                    rows = robust.nonzero().flatten()[fell]
                    adversarial[rows], robust[rows] = found[fell], False
        return adversarial
