from .options import Assignments, Device, ParamsFile, RowName, SeedChoice, TaskName, load_params
from .project import run_stage


def self_train(
    task: TaskName = None,
    row: RowName = None,
    seed: SeedChoice = None,
    device: Device = None,
    params: ParamsFile = None,
    assignments: Assignments = None,
) -> None:
    """Train the robust student on attacked target images, with the teacher's labels."""
    from srouda_core.config.grid import row_cells

    loaded = load_params(params, assignments)
    run_stage("self-train", loaded, row_cells(loaded, task, row, seed), device)
