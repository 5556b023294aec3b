"""Options that several commands take."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from srouda_core.errors import UserError

if TYPE_CHECKING:
    from srouda_core.config.params import Params

ParamsFile = Annotated[Path | None, Option("--params", help="A params file, whole or partial. Default: ./params.yaml.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting; repeats.")]
TaskName = Annotated[str | None, Option("--task", help="A task of the grid. Default: the first.")]
RowName = Annotated[str | None, Option("--row", help="A row of the grid. Default: all.")]
SeedChoice = Annotated[int | None, Option("--seed", min=0, max=2**32 - 1, help="Default: all of the grid's.")]
AllTasks = Annotated[bool, Option("--all-tasks", help="Every task of the grid.")]


def load_params(file: Path | None, assignments: list[str] | None, named: dict[str, Any] | None = None) -> Params:
    """`named` maps keys to the values of a command's own options; those that were not given are None."""
    from srouda_core.config.params import Params, overrides_of, parse_assignments

    return Params.load(file, overrides_of(named or {}, parse_assignments(assignments or [])))


def check_out(path: Path, ending: str) -> None:
    """Before any work, and so that a slip of the hand cannot overwrite a model or an image."""
    if path.suffix.lower() != ending or path.is_dir():
        raise UserError(f"--out: {path} must name a file that ends in {ending}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=path.parent).close()
