from .options import AllTasks, Assignments, ParamsFile, TaskName
from .project import OUT, Project
from .terminal import say


def report(
    task: TaskName = None, all_tasks: AllTasks = False, params: ParamsFile = None, assignments: Assignments = None
) -> None:
    """Write out/report.html, one self-contained page, and its plots to out/figures."""
    results = Project(params, assignments, task).results(all_tasks)
    from srouda_core.reporting.page import write_report

    write_report(results, OUT / "report.html", OUT / "figures")
    say(f"Report: {OUT / 'report.html'}")
