from pathlib import Path
from typing import Annotated

from typer import Option

from srouda_core.files import fingerprint, stamps, visible_files, write_text
from srouda_core.outputs import check_grid_folder

from .options import Assignments, ParamsFile, load_params
from .project import OUT
from .terminal import say


def check(
    params: ParamsFile = None,
    assignments: Assignments = None,
    stamp: Annotated[Path | None, Option(hidden=True)] = None,
) -> None:
    """Check every setting and row, and do no work."""
    loaded = load_params(params, assignments)
    loaded.check_watched()
    grid = loaded.grid()
    say(f"The settings are valid: {len(grid.tasks)} task(s) × {len(grid.rows)} row(s) × {len(grid.seeds)} seed(s).")
    if stamp:
        check_grid_folder(OUT)
        write_text(stamp, "checked\n")


def watch(name: str) -> None:
    """Write a stamp that differs whenever a file in the named entry of `folders` has changed."""
    path = Path(load_params(None, None).tree["folders"][name])
    write_text(
        OUT / "watched" / f"folder-{name}", fingerprint(stamps(visible_files(path) if path.is_dir() else [path]))
    )
