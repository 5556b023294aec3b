"""What evaluation stores: metrics.json, and the record of evidence.safetensors."""

from typing import Annotated

from pydantic import BaseModel, Field

from ..attacks.threat import Threat
from ..config.choices import Choices
from ..data.prepared import Duplicates
from ..records import Record
from ..training.records import History

Interval = list[float]  # Wilson's, at 95%
OMITTED = Field(exclude_if=lambda value: value is None)


class Accuracy(BaseModel):
    """Without labels there is no accuracy, only the share of answers that the attack left unchanged."""

    accuracy: float | None
    ci95: Interval | None
    unchanged: Annotated[float | None, OMITTED] = None
    unchanged_ci95: Annotated[Interval | None, OMITTED] = None
    n: Annotated[int | None, OMITTED] = None


class Check(BaseModel):
    passed: bool
    claim: str
    detail: str


class Metrics(Record):
    format: int = 2
    n: int
    left_out: int
    eps: float
    step: float
    restarts: int
    clean: float | None
    clean_ci95: Interval | None
    attacks: dict[str, Accuracy]
    worst_case: Accuracy
    checks: dict[str, Check]

    @property
    def threat(self) -> Threat:
        return Threat(self.eps)

    @property
    def shares(self) -> dict[str, float]:
        """Accuracies or, without labels, the shares of unchanged answers."""
        figures = self.attacks | {"worst case": self.worst_case}
        attacked = {name: figure.accuracy or figure.unchanged or 0.0 for name, figure in figures.items()}
        return attacked if self.clean is None else {"clean": self.clean} | attacked

    @property
    def failures(self) -> list[str]:
        return [f"{check.claim}: failed. {check.detail}" for check in self.checks.values() if not check.passed]


class Agreement(BaseModel):
    share: float
    ci95: Interval


class Teacher(BaseModel):
    n: int
    clean: Accuracy | None
    agreement: Agreement
    source: Accuracy | None = None  # on held-out source images
    second_opinion: float | None = None


class Protocol(BaseModel):
    source: str
    target: str
    tested_on: str
    protocol: str
    checkpoint: str = "last"
    preset: str
    method: str
    pretraining: str
    teacher_backbone: str
    backbone: str
    resolution: int
    weights: str
    robust_weights: str | None
    training_eps: float
    seed: int


class RunMetrics(Metrics):
    """Of a student whose teacher and data are at hand."""

    choices: Choices | None = None
    duplicates: Duplicates | None = None
    teacher: Teacher
    source_held_out: Accuracy
    feature_distance: float
    warnings: list[str]
    setup: Protocol


class CurvePoint(BaseModel):
    step: int
    clean: float
    robust: float
    pseudo_labels: float


class Evidence(Record):
    KIND = "evidence"
    format: int = 2
    classes: list[str]
    over_eps: dict[str, list[tuple[float, float]]]  # of the student and the teacher: ε and robust accuracy
    curves: list[CurvePoint]
    histories: dict[str, History]
    sample: int
    hardware: str
