from .options import Assignments, ParamsFile, TaskName, load_params
from .project import run_stage


def prepare(task: TaskName = None, params: ParamsFile = None, assignments: Assignments = None) -> None:
    """Decode a task's images and split them. The target's training images are written without labels."""
    from srouda_core.config.grid import row_cells

    loaded = load_params(params, assignments)
    run_stage("prepare", loaded, row_cells(loaded, task)[:1])
