from .options import AllTasks, Assignments, ParamsFile, TaskName, load_params
from .project import run_stage
from .terminal import show_results


def ablate(
    task: TaskName = None, all_tasks: AllTasks = False, params: ParamsFile = None, assignments: Assignments = None
) -> None:
    """Compare the grid's rows, in the terminal and as Markdown, CSV and LaTeX in out/tables."""
    from srouda_core.config.grid import row_cells

    loaded = load_params(params, assignments)
    ((job, _),) = run_stage("ablate", loaded, row_cells(loaded, task, all_tasks=all_tasks), together=True)
    show_results(job.results())
