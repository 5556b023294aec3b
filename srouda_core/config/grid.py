"""Picks cells from the grid of params.yaml."""

from collections.abc import Sequence

from ..errors import UserError, suggestion
from .params import Cell, Params


def _chosen[Item](option: str, name: str | None, items: Sequence[Item]) -> list[Item]:
    by_name = {str(getattr(item, "name", item)): item for item in items}
    if name is not None and name not in by_name:
        raise UserError(f"{option}: '{name}' is not in the grid of params.yaml. {suggestion(name, by_name)}")
    return list(items) if name is None else [by_name[name]]


def row_cells(
    params: Params, task: str | None, row: str | None = None, seed: int | None = None, all_tasks: bool = False
) -> list[Cell]:
    """What is not named means the first task, and every row and seed."""
    grid = params.grid()
    return [
        Cell(each, number, chosen.name, chosen.teacher, chosen.student)
        for each in (grid.tasks if all_tasks else _chosen("--task", task, grid.tasks)[:1])
        for chosen in _chosen("--row", row, grid.rows)
        for number in (grid.seeds if seed is None else [seed])
    ]


def teacher_cells(params: Params, task: str | None, teacher: str | None, seed: int | None) -> list[Cell]:
    grid = params.grid()
    cells = row_cells(params, task, grid.rows[0].name, seed)
    return [
        Cell(cell.task, cell.seed, teacher=name)
        for name in _chosen("--teacher", teacher, grid.teachers)
        for cell in cells
    ]
