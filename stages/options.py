"""Options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from srouda_core.config.params import Params

ParamsFile = Annotated[Path | None, Option("--params", help="A params file, whole or partial. Default: ./params.yaml.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting; repeats.")]
TaskName = Annotated[str | None, Option("--task", help="A task of the grid. Default: the first.")]
RowName = Annotated[str | None, Option("--row", help="A row of the grid. Default: all.")]
SeedChoice = Annotated[int | None, Option("--seed", min=0, max=2**32 - 1, help="Default: all of the grid's.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda, cuda:1 or mps. Default: the best.")]
AllTasks = Annotated[bool, Option("--all-tasks", help="Every task of the grid.")]


def load_params(file: Path | None, assignments: list[str] | None, named: dict[str, Any] | None = None) -> Params:
    """`named` maps keys to the values of a command's own options; those that were not given are None."""
    from srouda_core.config.params import Params
    from srouda_core.config.trees import overrides_of, parse_assignments

    return Params.load(file, overrides_of(named or {}, parse_assignments(assignments or [])))
