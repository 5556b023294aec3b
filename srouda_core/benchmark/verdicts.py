"""The time to a verdict on a trained model, beside torchattacks' PGD-20 and pyautoattack's standard suite."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..attacks.named import attack
from ..attacks.verdict import exact_logits
from ..config.names import show_eps
from ..hardware import seeded
from ..progress import Progress
from .attacks import STEPS, Peer, batched, best_batch, peers
from .strength import labelled_sample
from .timing import OURS, Timing, comparison, in_turn, seconds_of

SMALL_SIDE = 64
IMAGES = {"verdicts": (1024, 32), "autoattack": (96, 8)}  # small ones, and photos
SEARCH_ROUNDS, SEARCH_IMAGES = 6, 128


def _standing(model: nn.Module, images: Tensor, adversarial: Tensor, labels: Tensor) -> int:
    clean, attacked = (exact_logits(model, each).argmax(1) == labels for each in (images, adversarial))
    return int((clean & attacked).sum())


def telling_eps(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Whole grey levels at which about half of the images stand."""
    low, high = 0, 2**SEARCH_ROUNDS
    while high - low > 1:
        middle = (low + high) // 2
        standing = _standing(model, images, attack(model, images, labels, "pgd10", middle / 255), labels)
        low, high = (middle, high) if 2 * standing >= len(images) else (low, middle)
    return max(low, 1) / 255


def _standard_suite(model: nn.Module, eps: float, size: int, images: Tensor, labels: Tensor) -> Tensor:
    from pyautoattack import AutoAttack

    suite = AutoAttack(model, eps=eps, seed=int(torch.randint(2**31, ())), device=images.device)
    targets = min(suite.fab.n_target_classes, exact_logits(model, images[:1]).shape[1] - 1)
    suite.fab.n_target_classes = suite.apgd_targeted.n_target_classes = targets
    found = suite.run_standard_evaluation(images, labels, batch_size=size)
    return found[0] if isinstance(found, tuple) else found  # type: ignore[no-any-return]


def verdict_rows(
    group: str, file: Path, target: str, budgets: Sequence[float], limit: int | None, rounds: int, progress: Progress
) -> Iterator[dict[str, Any]]:
    """Each round has a seed of its own, so the counts show the spread between seeds too."""
    model, images, labels = labelled_sample(file, target, limit or IMAGES[group][0], progress)
    is_small = images.shape[-1] <= SMALL_SIDE
    images, labels = (part[: limit or IMAGES[group][not is_small]] for part in (images, labels))
    size = best_batch(model, "torchattacks", images, labels)
    for eps in budgets or [telling_eps(model, images[:SEARCH_IMAGES], labels[:SEARCH_IMAGES])]:
        name = "autoattack" if group == "autoattack" else f"pgd{STEPS}"
        contenders: dict[str, Peer] = {OURS: partial(attack, model, name=name, eps=eps)}
        if group == "autoattack":
            contenders["pyautoattack"] = partial(_standard_suite, model, eps, size)
        else:
            contenders["torchattacks"] = partial(batched, peers(model, eps, STEPS)["torchattacks"], size)
        counts: dict[str, list[int]] = {each: [] for each in contenders}

        def judged(each: str, contenders: dict[str, Peer] = contenders, counts: dict[str, list[int]] = counts) -> None:
            with seeded(len(counts[each]), images.device):
                counts[each].append(_standing(model, images, contenders[each](images, labels), labels))

        works = {each: partial(judged, each) for each in contenders}
        if group == "autoattack":  # too long for a round that only warms up
            times = [{each: seconds_of(work) for each, work in works.items()} for _ in range(rounds if is_small else 1)]
            timings = {each: Timing([seconds[each] for seconds in times], None) for each in works}
        else:
            timings = in_turn(works, rounds)
        work = f"{name} to a verdict, {len(images)} images of {images.shape[-1]} px, ε = {show_eps(eps)}"
        yield comparison(work, timings, len(images)) | {"standing": counts, "peers_batch": size}
