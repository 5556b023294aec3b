from itertools import product

from .options import Assignments, ParamsFile, RowName, SeedChoice, TaskName
from .project import Project
from .terminal import start_work


def self_train(
    task: TaskName = None,
    row: RowName = None,
    seed: SeedChoice = None,
    params: ParamsFile = None,
    assignments: Assignments = None,
) -> None:
    """Train the robust student on attacked target images, with the teacher's labels."""
    project = Project(params, assignments, task)
    cells = product(project.rows(row), project.seeds(seed))
    progress = start_work()
    from srouda_core.training import group
    from srouda_core.training.stages import Trainer, check_trainable

    data = project.training_data
    with group.joined():
        for chosen, number in cells:
            settings = project.settings(number, chosen.teacher, chosen.student)
            check_trainable(settings)
            teacher = project.made(project.teacher_folder(chosen.teacher, number) / "teacher.safetensors", "pretrain")
            Trainer(settings, data, project.cache, progress).self_train(teacher, project.student_folder(chosen, number))
