from itertools import product
from typing import Annotated

from typer import Option

from .options import Assignments, ParamsFile, SeedChoice, TaskName
from .project import Project
from .terminal import start_work


def pretrain(
    task: TaskName = None,
    teacher: Annotated[str | None, Option(help="A teacher of the grid. Default: all.")] = None,
    seed: SeedChoice = None,
    params: ParamsFile = None,
    assignments: Assignments = None,
) -> None:
    """Train the teacher on the labelled source and the unlabelled target, with MDD and RMA."""
    project = Project(params, assignments, task)
    cells = product(project.teachers(teacher), project.seeds(seed))
    progress = start_work()
    from srouda_core.training import group
    from srouda_core.training.stages import Trainer, check_trainable

    data = project.training_data
    with group.joined():
        for name, number in cells:
            settings = project.settings(number, name)
            check_trainable(settings)
            Trainer(settings, data, project.cache, progress).pretrain(project.teacher_folder(name, number))
