"""The grid of params.yaml, and where the pipeline keeps each of its cells. dvc.yaml names the same paths."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from srouda_core.errors import UserError, suggestion

from .options import load_params

if TYPE_CHECKING:
    from srouda_core.config.schema import Row, Settings, Task
    from srouda_core.data.prepared import TrainingData
    from srouda_core.reporting.results import Result

OUT = Path("out")


def cache_folder(default: Path) -> Path:
    return Path(os.environ.get("SROUDA_CACHE") or default).expanduser()


def _chosen[Item](option: str, name: str | None, items: Sequence[Item]) -> list[Item]:
    by_name = {str(getattr(item, "name", item)): item for item in items}
    if name is not None and name not in by_name:
        raise UserError(f"{option}: '{name}' is not in the grid of params.yaml. {suggestion(name, by_name)}")
    return list(items) if name is None else [by_name[name]]


class Project:
    def __init__(self, file: Path | None, assignments: list[str] | None, task: str | None) -> None:
        self.params = load_params(file, assignments)
        self.grid = self.params.grid()
        self.task = _chosen("--task", task, self.grid.tasks)[0]
        self.data = OUT / "data" / self.task.name
        self.cache = cache_folder(Path(".cache"))

    def rows(self, name: str | None) -> list[Row]:
        return _chosen("--row", name, self.grid.rows)

    def teachers(self, name: str | None) -> list[str]:
        return _chosen("--teacher", name, self.grid.teachers)

    def seeds(self, seed: int | None) -> list[int]:
        return self.grid.seeds if seed is None else [seed]

    @cached_property
    def training_data(self) -> TrainingData:
        from srouda_core.data.prepared import TrainingData

        return TrainingData.open(self.data)

    def settings(self, seed: int, teacher: str, student: str | None = None) -> Settings:
        data = self.training_data
        return self.params.settings(data.kind, teacher, student, data.workload).model_copy(update={"seed": seed})

    @staticmethod
    def made(path: Path, stage: str) -> Path:
        if not path.exists():
            raise UserError(f"{path} is missing. Run `{stage}` first, or `dvc repro`.")
        return path

    def teacher_folder(self, teacher: str, seed: int) -> Path:
        return OUT / "teachers" / self.task.name / teacher / str(seed)

    def student_folder(self, row: Row, seed: int) -> Path:
        return OUT / "students" / self.task.name / row.name / str(seed)

    def evaluation_folder(self, row: Row, seed: int, task: Task | None = None) -> Path:
        return OUT / "evaluations" / (task or self.task).name / row.name / str(seed)

    def results(self, all_tasks: bool) -> list[Result]:
        """Of the grid's rows, not of what lies on disk: removed rows leave their outputs behind."""
        from srouda_core.reporting.results import Evaluation, Result

        def evaluations(task: Task, row: Row) -> list[Evaluation]:
            return [
                Evaluation.open(self.made(self.evaluation_folder(row, seed, task), "evaluate"))
                for seed in self.grid.seeds
            ]

        tasks = self.grid.tasks if all_tasks else [self.task]
        return [Result(task.name, row.name, evaluations(task, row)) for task in tasks for row in self.grid.rows]
