from typing import Annotated

from typer import Option

from .options import Assignments, Device, ParamsFile, SeedChoice, TaskName, load_params
from .project import run_stage


def pretrain(
    task: TaskName = None,
    teacher: Annotated[str | None, Option(help="A teacher of the grid. Default: all.")] = None,
    seed: SeedChoice = None,
    device: Device = None,
    params: ParamsFile = None,
    assignments: Assignments = None,
) -> None:
    """Train the teacher on the labelled source and the unlabelled target, with MDD and RMA."""
    from srouda_core.config.grid import teacher_cells

    loaded = load_params(params, assignments)
    run_stage("pretrain", loaded, teacher_cells(loaded, task, teacher, seed), device)
