from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from srouda_core.files import code_fingerprint, fingerprint, replacing
from srouda_core.progress import Progress

from .options import Assignments, ParamsFile, load_params
from .project import cache_folder
from .run_folder import RunFolder
from .terminal import clock, complain, say, show_results, start_work

if TYPE_CHECKING:
    from srouda_core.config.params import Params
    from srouda_core.config.schema import Task
    from srouda_core.training.stages import Trainer

RESULTS = (
    "model.safetensors",
    "teacher.safetensors",
    "metrics.json",
    "report.html",
    "figures",
    "tables",
    "data",
    "to-label",
)


def run(
    source: Annotated[str, Option(help="Labelled images: a named domain, a folder per class, or a list file.")],
    target: Annotated[str, Option(help="The same, or any folder of unlabelled images.")],
    out: Annotated[Path, Option(help="The folder for the results and the resume state.")],
    target_test: Annotated[str | None, Option(help="Labelled target images to test on.")] = None,
    method: Annotated[
        str | None, Option(help="srouda, uda, source-at, at-uda, uda-at, rfa, dial, artuda, dart, tarot.")
    ] = None,
    preset: Annotated[str | None, Option(help="fast or paper.")] = None,
    effort: Annotated[
        float | None, Option(help="Multiplies the training steps: more is slower, and more robust.")
    ] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    weights: Annotated[
        str | None, Option(metavar="FILE", help="The student's starting weights, in place of a download.")
    ] = None,
    teacher_weights: Annotated[
        str | None, Option(metavar="FILE", help="The same, for a teacher's own backbone.")
    ] = None,
    params: ParamsFile = None,
    assignments: Assignments = None,
) -> None:
    """Run every stage for one task, without DVC or git. The same command resumes a run that was stopped."""
    named = {"self_train.method": method, "preset": preset, "effort": effort, "seed": seed}
    loaded = load_params(params, assignments, named | {"model.weights": weights, "pretrain.weights": teacher_weights})
    from srouda_core.config.names import check_domain
    from srouda_core.config.schema import Task

    for option, domain in {"--source": source, "--target": target, "--target-test": target_test}.items():
        if domain is not None:
            check_domain(domain, option)
    progress = start_work()
    from srouda_core.training import group

    folder = RunFolder(out)
    with group.joined(), nullcontext() if group.rank() else folder.claimed(RESULTS):
        _run_stages(loaded, Task(name="run", source=source, target=target, target_test=target_test), folder, progress)


def _run_stages(params: Params, task: Task, folder: RunFolder, progress: Progress) -> None:
    from srouda_core.data.prepare import Preparation
    from srouda_core.data.prepared import TrainingData
    from srouda_core.training import group
    from srouda_core.training.stages import Trainer, check_trainable

    preparation = Preparation(task, lambda kind: params.settings(kind).data, progress)
    check_trainable(params.settings(preparation.kind))
    data = folder.stage("data", group.of_first(fingerprint(preparation.state(), code_fingerprint("data"))))
    if not group.rank() and not data.exists():
        preparation.write(data)
    group.wait_for_all()

    prepared = TrainingData.open(data)
    settings = params.settings(prepared.kind, workload=prepared.workload)
    trainer = Trainer(settings, prepared, cache_folder(folder.work), progress)
    teacher = folder.stage("teacher", trainer.teacher_key())
    if not teacher.exists():
        if not group.rank():
            _show_plan(trainer)
        trainer.pretrain(teacher)
    student = folder.stage("student", trainer.student_key(teacher / "teacher.safetensors"))
    if not student.exists():
        trainer.self_train(teacher / "teacher.safetensors", student)
    if not group.rank():
        _evaluate_and_publish(trainer, folder, data, teacher, student)
    group.wait_for_all()


def _show_plan(trainer: Trainer) -> None:
    from srouda_core.hardware import describe, pick_device
    from srouda_core.training.estimate import estimated_seconds

    settings, data, pretrain = trainer.settings, trainer.data, trainer.settings.pretrain
    teacher = settings.model.backbone if pretrain.backbone == "same" else pretrain.backbone
    lines = [
        f"Data: {len(data.source):,} source and {len(data.target):,} target images to train on, "
        f"{len(data.classes)} classes, taken as {data.kind} at {'×'.join(map(str, data.input_shape))}.",
        f"Teacher: {'frozen ' if pretrain.frozen else ''}{teacher}, {pretrain.method}, {pretrain.steps:,} steps. "
        f"Student: {settings.model.backbone}, {settings.self_train.method}, {settings.self_train.steps:,} steps.",
        f"Training should take about {clock(estimated_seconds(settings, data))} on {describe(pick_device())}.",
    ]
    complain("\n".join(lines), style=None)


def _evaluate_and_publish(trainer: Trainer, folder: RunFolder, data: Path, teacher: Path, student: Path) -> None:
    from srouda_core.evaluation.evidence import gather_evidence
    from srouda_core.reporting.page import write_report
    from srouda_core.reporting.results import Evaluation, Result
    from srouda_core.reporting.tables import write_tables

    settings = trainer.settings
    key = fingerprint(data.name, teacher.name, student.name, settings.evaluate, code_fingerprint("evaluation"))
    evaluation = folder.stage("evaluation", key)
    if not evaluation.exists():
        gather_evidence(data, teacher, student, settings, evaluation, trainer.progress)
    results = [Result("run", settings.self_train.method, [Evaluation.open(evaluation)])]
    report = folder.stage("report", fingerprint(key, code_fingerprint("reporting")))
    if not report.exists():
        with replacing(report) as draft:
            write_tables(results, draft / "tables")
            write_report(results, draft / "report.html", draft / "figures")

    homes = {"model.safetensors": student, "teacher.safetensors": teacher, "metrics.json": evaluation, "to-label": data}
    published = {name: homes.get(name, report) / name for name in RESULTS if name != "data"}
    published |= {f"data/{part.name}": part for part in data.iterdir() if part.name != "to-label"}
    folder.publish(published, [data, teacher, student, evaluation, report])
    show_results(results)
    if published["to-label"].exists():
        say(f"To measure accuracy, sort {folder.path / 'to-label'} into a folder per class and `evaluate` on it.")
    say(f"Model: {folder.path / 'model.safetensors'}\nReport: {folder.path / 'report.html'}")
