from .options import AllTasks, Assignments, ParamsFile, TaskName, load_params
from .project import OUT, run_stage
from .terminal import say


def report(
    task: TaskName = None, all_tasks: AllTasks = False, params: ParamsFile = None, assignments: Assignments = None
) -> None:
    """Write out/report.html, one self-contained page, and its plots to out/figures."""
    from srouda_core.config.grid import row_cells

    loaded = load_params(params, assignments)
    run_stage("report", loaded, row_cells(loaded, task, all_tasks=all_tasks), together=True)
    say(f"Report: {OUT / 'report.html'}")
