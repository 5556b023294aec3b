"""The DVC door: runs a stage on cells of the grid, in out/."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from srouda_core.files import cache_folder
from srouda_core.outputs import check_grid_folder

from .terminal import working

if TYPE_CHECKING:
    from srouda_core.config.params import Cell, Params
    from srouda_core.pipeline import Job, Stage

OUT = Path("out")


def locate(stage: Stage, cell: Cell) -> Path:
    return OUT / stage.folder.format(**cell._asdict())


def run_stage(
    name: str, params: Params, cells: Sequence[Cell], device: str | None = None, together: bool = False
) -> list[tuple[Job, Any]]:
    """Gives each job with what it returned."""
    check_grid_folder(OUT)
    from srouda_core.pipeline import STAGES, Job
    from srouda_core.training import group

    with working(device) as progress, group.joined():
        parts = [cells] if together else [[cell] for cell in cells]
        jobs = [Job(params, part, locate, cache_folder(Path(".cache")), progress) for part in parts]
        return [(job, STAGES[name].run(job)) for job in jobs]
