"""Whole commands, timed from outside, start-up included."""

import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from ..errors import UserError
from ..evaluation.records import Metrics
from ..hardware import pick_device
from ..reporting.published import published
from .steps import STEPS_A_ROUND
from .timing import OURS, Timing, comparison, in_turn, seconds_of

AUTHORS_STEPS = 20_000
# The shortest schedule that we found to pass the paper's MNIST→USPS result on three seeds.
SHORTEST = ("--set=pretrain.steps=250", "--set=self_train.steps=100", "--set=pretrain.measure=false")
SHORTEST_SEEDS = (0, 1, 2)


def call(command: Sequence[str]) -> str:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path}, check=False)
    if done.returncode:
        raise UserError(f"`{' '.join(command)}` failed:\n{done.stderr[-2000:]}")
    return done.stdout


def command_row(work: str, command: Sequence[str], rounds: int) -> dict[str, Any]:
    timing = in_turn({OURS: partial(call, command)}, rounds)[OURS]
    return comparison(work, {OURS: Timing(timing.seconds, None)}, None)


def run_row(
    work: str, cli: Sequence[str], options: Sequence[str], seeds: Sequence[int], step_row: dict[str, Any]
) -> dict[str, Any]:
    """Beside the authors' schedule, whose time is that of the plain loop's measured step, multiplied."""
    seconds, results = [], []
    for seed in seeds:
        with TemporaryDirectory() as out:
            command = [*cli, "run", "--source=mnist", "--target=usps", f"--out={out}", f"--seed={seed}", *options]
            command.append(f"--device={pick_device()}")
            seconds.append(seconds_of(partial(call, command)))
            shares = Metrics.read_json(Path(out, "metrics.json")).shares
            results.append([100 * shares["clean"], 100 * shares["pgd20"]])
    plain = median(step_row["timings"]["plain loop"]["seconds"]) / STEPS_A_ROUND * AUTHORS_STEPS
    timings = {OURS: Timing(seconds, None), "20,000 plain steps (extrapolated)": Timing([plain], None)}
    paper = published("mnist", "usps", "srouda")
    assert paper is not None
    passes = all(clean >= paper[0] and robust >= paper[1] for clean, robust in results)
    label = work if passes else f"{work} (MISSED the paper's result)"
    return comparison(label, timings, None) | {"clean_and_pgd20": results, "passes_paper": passes}
