from .options import AllTasks, Assignments, ParamsFile, TaskName
from .project import OUT, Project
from .terminal import show_results


def ablate(
    task: TaskName = None, all_tasks: AllTasks = False, params: ParamsFile = None, assignments: Assignments = None
) -> None:
    """Compare the grid's rows, in the terminal and as Markdown, CSV and LaTeX in out/tables."""
    results = Project(params, assignments, task).results(all_tasks)
    from srouda_core.reporting.tables import write_tables

    write_tables(results, OUT / "tables")
    show_results(results)
