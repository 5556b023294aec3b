"""Every stage for one task, in one folder, without DVC or git."""

import gc
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from .config.names import check_domain, named_domain
from .config.params import Cell, Params
from .config.schema import Task
from .config.trees import overrides_of
from .errors import UserError, plain_os_errors
from .files import cache_folder
from .hardware import tuned
from .models.checkpoint import load_model
from .models.classifier import Classifier
from .pipeline import STAGES, Job
from .progress import LOGGED, Progress
from .reporting.results import Result
from .run_folder import RunFolder
from .training import group
from .training.building import check_trainable

type Place = str | PathLike[str]

# What appears in the folder, and the stage that makes it.
RESULTS = {"model.safetensors": "self-train", "teacher.safetensors": "pretrain", "metrics.json": "evaluate"}
RESULTS |= {"report.html": "report", "figures": "report", "tables": "ablate", "to-label": "prepare"}


@dataclass(frozen=True)
class Adapted:
    folder: Path
    result: Result

    @cached_property
    def model(self) -> Classifier:
        return load_model(self.folder / "model.safetensors")

    @property
    def metrics(self) -> dict[str, Any]:
        return self.result.metrics.model_dump(mode="json")

    @property
    def report(self) -> Path:
        return self.folder / "report.html"


def adapt(
    source: Place | Sequence[Place],
    target: Place,
    out: Place = "out",
    *,
    target_test: Place | None = None,
    from_: Place | None = None,
    method: str | None = None,
    preset: str | None = None,
    effort: float | None = None,
    seed: int | None = None,
    weights: Place | None = None,
    teacher_weights: Place | None = None,
    device: str | None = None,
    params: Place | None = None,
    settings: dict[str, Any] | None = None,
    progress: Progress = LOGGED,
) -> Adapted:
    """`srouda run`, with its options as keywords and `settings` for `--set`. A mistake raises UserError."""
    named: dict[str, Any] = {"self_train.method": method, "preset": preset, "effort": effort, "seed": seed}
    named |= {"model.weights": weights, "pretrain.weights": teacher_weights}
    loaded = Params.load(Path(params) if params else None, overrides_of(named, settings or {}))
    if not (sources := [source] if isinstance(source, str | PathLike) else source):
        raise UserError("source: name at least one.")
    task = Task.model_construct(
        name="run",
        source=[*map(_spelt, sources)],
        target=_spelt(target),
        target_test=None if target_test is None else _spelt(target_test),
        start=None if from_ is None else fspath(from_),
    )
    names = [check_domain(name, role) for role, name in task.inputs]
    cell = Cell(task, (chosen := loaded.settings("digits")).seed, chosen.self_train.method)
    with plain_os_errors(), tuned(device), group.joined():
        paths = [name for name in names if not named_domain(name)] + ([task.start] if task.start else [])
        folder = RunFolder(Path(out).expanduser(), [*RESULTS, "data"], paths)
        with nullcontext() if group.rank() else folder.claimed():
            homes, result = _run_stages(loaded, cell, folder, progress)
            gc.collect()  # Windows moves no file that is still mapped
            group.wait_for_all()
            if not group.rank():
                data = {f"data/{name}": homes["prepare"] / name for name in STAGES["prepare"].writes}
                folder.publish({name: homes[stage] / name for name, stage in RESULTS.items()} | data, homes.values())
            group.wait_for_all()
    return Adapted(folder.path, result)


def _spelt(domain: Place) -> str:
    """A path object never means a named data set."""
    return f"./{domain}" if not isinstance(domain, str) and named_domain(fspath(domain)) else fspath(domain)


def _run_stages(params: Params, cell: Cell, folder: RunFolder, progress: Progress) -> tuple[dict[str, Path], Result]:
    """A stage's folder is named by its key, so a stage runs only if something that decides it has changed."""
    homes: dict[str, Path] = {}
    job = Job(params, [cell], lambda stage, _cell: homes[stage.name], cache_folder(folder.work), progress)
    check_trainable(params.settings(job.preparation.kind))
    for stage in STAGES.values():
        home = homes[stage.name] = folder.stage(stage.name, group.of_first(stage.key(job)))
        if not group.of_first(all((home / name).exists() for name in stage.writes)):
            stage.run(job)
        group.wait_for_all()
    return homes, job.results()[0]
