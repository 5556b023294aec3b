from .options import Assignments, ParamsFile, TaskName
from .project import Project
from .terminal import say, start_work


def prepare(task: TaskName = None, params: ParamsFile = None, assignments: Assignments = None) -> None:
    """Decode a task's images and split them. The target's training images are written without labels."""
    project = Project(params, assignments, task)
    progress = start_work()
    from srouda_core.data.prepare import Preparation

    Preparation(project.task, lambda kind: project.params.settings(kind).data, progress).write(project.data)
    say(f"Prepared {project.data}")
