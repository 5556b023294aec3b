"""The way from two folders to a report. `run`, `adapt` and the DVC commands all go through these stages.

prepare ──► pretrain ───────────► self-train ──► evaluate ──► ablate ──► report
tensors     choices and teacher   student        metrics      tables     report.html
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from .config.choices import EXTREMES, Choices
from .config.params import Cell, Params
from .config.schema import Kind, Settings
from .data.prepare import Earlier, Preparation
from .data.prepared import TrainingData
from .errors import UserError
from .evaluation.evidence import Evaluation, gather_evidence
from .files import RUN_MARKER, code_fingerprint, file_fingerprint, files_below, fingerprint
from .hardware import release_memory
from .measuring.survey import survey
from .methods.table import STUDENTS, TEACHERS
from .models.checkpoint import ModelRecord, read_checkpoint
from .progress import Progress
from .reporting.results import Result
from .reporting.tables import write_tables
from .training import group
from .training.building import check_trainable, weight_files
from .training.estimate import announce
from .training.trainer import Trainer

NEW_THREAT = 1.25  # times the budget of an earlier model


class Input(NamedTuple):
    """Files that an earlier stage wrote. `digest` stands in for their bytes, or for something from outside."""

    stage: str = ""
    names: tuple[str, ...] = ()
    digest: Callable[[Job], object] | None = None


@dataclass(frozen=True)
class Stage:
    name: str
    settings: tuple[str, ...]
    reads: tuple[Input, ...]
    code: tuple[str, ...]  # with all that these modules import
    folder: str  # below out/, under DVC
    writes: tuple[str, ...]
    work: Callable[[Job, Path], object]
    parallel: bool = False  # every process of torchrun takes part

    def key(self, job: Job) -> str:
        """Changes when anything that the stage declares does."""
        settings = [job.params.settings(each, job.cell).model_dump(include={*self.settings}) for each in EXTREMES]
        inputs = [each.digest(job) if each.digest else job.contents(each) for each in self.reads]
        return fingerprint(settings, inputs, code_fingerprint(*self.code))

    def run(self, job: Job) -> object:
        release_memory()
        return self.work(job, job.locate(self, job.cell)) if self.parallel or not group.rank() else None


@dataclass(frozen=True)
class Job:
    """What a stage works on: one cell of the grid or, for the tables and the report, several."""

    params: Params
    cells: Sequence[Cell]
    locate: Callable[[Stage, Cell], Path]
    cache: Path
    progress: Progress

    @property
    def cell(self) -> Cell:
        return self.cells[0]

    def made(self, name: str, cell: Cell | None = None) -> Path:
        """The folder of a stage that has run."""
        folder = self.locate(STAGES[name], cell or self.cell)
        if not folder.exists():
            raise UserError(f"{folder} is missing. Run `{name}` first, or `dvc repro`.")
        return folder

    def contents(self, read: Input) -> list[str]:
        return [file_fingerprint(file) for name in read.names for file in files_below(self.made(read.stage) / name)]

    @cached_property
    def preparation(self) -> Preparation:
        task, earlier = self.cell.task, None
        if task.start is not None:
            model, record, seen = read_checkpoint(file := Path(task.start).expanduser())
            earlier = Earlier(file, model.input_shape, record.intake, seen.numpy())
        return Preparation(task, lambda kind: self.params.settings(kind).data, self.cache, self.progress, earlier)

    @cached_property
    def data(self) -> TrainingData:
        return TrainingData.open(self.made("prepare"))

    def settings(self, choices: Kind | Choices | None = None) -> Settings:
        """With the teacher's choices, unless others are given."""
        choices = choices or self.teachers_choices
        return self.params.settings(choices, self.cell, self.data.workload)

    @cached_property
    def teachers_choices(self) -> Choices:
        record, _ = ModelRecord.read(self.made("pretrain") / "teacher.safetensors", mapped=True)
        choices = record.choices or Choices(kind=self.data.kind)
        if self.data.start:  # a student has much to learn against a threat that the earlier model has not met
            earlier, wanted = (
                ModelRecord.read(self.data.start, mapped=True)[0],
                self.params.settings(choices, self.cell),
            )
            if wanted.norm != earlier.norm or wanted.eps > NEW_THREAT * (earlier.eps or 0):
                return choices.model_copy(update={"effort": 1})
        return choices

    def trainer(self, stage: Stage, choices: Choices) -> Trainer:
        check_trainable(settings := self.settings(choices))
        record = settings.model_dump(include={*stage.settings})
        start = self.cell.task.start
        earlier = () if start is None else (Path(start).expanduser().parent / RUN_MARKER,)
        return Trainer(settings, self.data, stage.key(self), record, self.cache, self.progress, choices, earlier)

    def results(self) -> list[Result]:
        """Of the cells, not of what lies on disk: removed rows leave their outputs behind."""
        rows = groupby(self.cells, lambda cell: (cell.task.name, cell.row))
        return [Result(*row, [Evaluation.open(self.made("evaluate", cell)) for cell in seeds]) for row, seeds in rows]


def _pretrain(job: Job, folder: Path) -> None:
    choices, second_opinion = survey(job.settings, job.data, job.progress)
    if job.cell.teacher is None and not group.rank():  # in a grid, the students are not known yet
        announce(job.settings(choices), job.data, job.progress)
    release_memory()
    job.trainer(PRETRAIN, choices).pretrain(folder, second_opinion)


def _self_train(job: Job, folder: Path) -> None:
    job.trainer(SELF_TRAIN, job.teachers_choices).self_train(job.made("pretrain") / "teacher.safetensors", folder)


def _evaluate(job: Job, folder: Path) -> object:
    data, teacher, student = map(job.made, ("prepare", "pretrain", "self-train"))
    return gather_evidence(data, teacher, student, job.settings(), folder, job.progress)


def _report(job: Job, folder: Path) -> None:
    from .reporting.page import write_report  # matplotlib is slow to import

    write_report(job.results(), folder / "report.html", folder / "figures")


def _training(job: Job, methods: Sequence[str | None], weights: tuple[str, ...]) -> object:
    """What decides a training run from outside the pipeline: its method's code, starting weights and hardware."""
    code = code_fingerprint(*(f"methods.{entry.partition(':')[0]}" for entry in methods if entry))
    settings = job.settings(job.data.kind)
    files = [file_fingerprint(file) for key, file in weight_files(settings).items() if key.startswith(weights)]
    return code, files, group.hardware(settings.precision)


def _teachers_means(job: Job) -> object:
    return _training(job, [TEACHERS[job.settings(job.data.kind).pretrain.method]], ("model", "pretrain"))


def _students_means(job: Job) -> object:
    return _training(job, [STUDENTS[job.settings().self_train.method], STUDENTS["source-at"]], ("model", "self_train"))


TRAINING_SPLITS = ("task.json", "seen.safetensors", "source_train", "target_train")
TRAINING_DATA = Input("prepare", TRAINING_SPLITS, lambda job: job.data.fingerprint())
TEST_DATA = Input("prepare", ("task.json", "source_test", "target_test"))
EVALUATIONS = Input("evaluate", ("metrics.json", "evidence.safetensors"))

PREPARE = Stage(
    "prepare",
    settings=("data",),
    reads=(Input(digest=lambda job: job.preparation.state()),),
    code=("data.prepare",),
    folder="data/{task.name}",
    writes=(*TRAINING_SPLITS, "source_test", "target_test"),
    work=lambda job, folder: job.preparation.write(folder),
)
PRETRAIN = Stage(
    "pretrain",
    settings=("preset", "seed", "precision", "model", "pretrain"),
    reads=(TRAINING_DATA, Input(digest=_teachers_means)),
    code=("measuring.survey", "training.trainer"),
    folder="teachers/{task.name}/{teacher}/{seed}",
    writes=("teacher.safetensors", "history.json"),
    work=_pretrain,
    parallel=True,
)
SELF_TRAIN = Stage(
    "self-train",
    settings=(*PRETRAIN.settings, "norm", "eps", "self_train"),
    reads=(TRAINING_DATA, Input("pretrain", ("teacher.safetensors",)), Input(digest=_students_means)),
    code=("training.trainer",),
    folder="students/{task.name}/{row}/{seed}",
    writes=("model.safetensors", "history.json"),
    work=_self_train,
    parallel=True,
)
EVALUATE = Stage(
    "evaluate",
    settings=("precision", "evaluate"),
    reads=(TEST_DATA, Input("pretrain", PRETRAIN.writes), Input("self-train", (*SELF_TRAIN.writes, "snapshots"))),
    code=("evaluation.evidence",),
    folder="evaluations/{task.name}/{row}/{seed}",
    writes=EVALUATIONS.names,
    work=_evaluate,
)
ABLATE = Stage(
    "ablate",
    settings=(),
    reads=(EVALUATIONS,),
    code=("reporting.tables",),
    folder="",
    writes=("tables/results.md", "tables/results.csv", "tables/results.tex", "tables/summary.json"),
    work=lambda job, folder: write_tables(job.results(), folder / "tables"),
)
REPORT = Stage(
    "report",
    settings=(),
    reads=(
        EVALUATIONS,
        Input(digest=lambda _job: file_fingerprint(Path(__file__).parent / "reporting/report.html.jinja")),
    ),
    code=("reporting.page",),
    folder="",
    writes=("figures", "report.html"),
    work=_report,
)
STAGES = {stage.name: stage for stage in (PREPARE, PRETRAIN, SELF_TRAIN, EVALUATE, ABLATE, REPORT)}
