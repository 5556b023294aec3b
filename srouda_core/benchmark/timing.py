"""Times contenders in turn, on the same work."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..hardware import describe, pick_device, pick_precision, release_memory

Work = Callable[[], object]

OURS = "srouda"
CLEAR_PEAK = Path("/proc/self/clear_refs")


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak_megabytes: float | None  # above what the process held before


def seconds_of(work: Work) -> float:
    wait: Work = torch.accelerator.synchronize if pick_device().type != "cpu" else lambda: None
    wait()
    started = perf_counter()
    work()
    wait()
    return perf_counter() - started


def _peak_megabytes(work: Work) -> float | None:
    if pick_device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - held) / 1e6
    if not CLEAR_PEAK.exists():
        work()
        return None

    def kilobytes() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    release_memory()
    CLEAR_PEAK.write_text("5")
    held = kilobytes()
    work()
    return (kilobytes() - held) / 1e3


def in_turn(contenders: Mapping[str, Work], rounds: int) -> dict[str, Timing]:
    """A first round warms up and measures memory; the others alternate, so that drift meets all alike."""
    peaks = {name: _peak_megabytes(work) for name, work in contenders.items()}
    times = [{name: seconds_of(work) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: Timing([each[name] for each in times], peaks[name]) for name in contenders}


def operations_of(work: Work) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return int(counter.get_total_flops())


def machine() -> str:
    return f"{describe(pick_device())}, {pick_precision(pick_device())}, torch {torch.__version__}"


@cache
def matmul_rate() -> float:
    """Operations a second, at the precision that we compute in."""
    device = pick_device()
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device).to(pick_precision(device))
    return float(2 * side**3 / min(seconds_of(lambda: matrix @ matrix) for _ in range(8)))


def comparison(
    work: str, timings: Mapping[str, Timing], images: int | None, operations: int | None = None
) -> dict[str, Any]:
    """Our median time beside the fastest peer's."""
    medians = {name: median(timing.seconds) for name, timing in timings.items()}
    peer = min((name for name in medians if name != OURS), key=medians.__getitem__, default=None)
    return {
        "work": work,
        "seconds": medians[OURS],
        "peer": peer,
        "ratio": peer and medians[peer] / medians[OURS],
        "images_per_second": images and images / medians[OURS],
        "matmul_share": operations and operations / medians[OURS] / matmul_rate(),
        "timings": {name: vars(timing) for name, timing in timings.items()},
    }
