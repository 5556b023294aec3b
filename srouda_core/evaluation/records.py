"""What evaluation stores: metrics.json, and the record of evidence.safetensors."""

from typing import Annotated

from pydantic import BaseModel, Field

from ..attacks.threat import Threat
from ..config.choices import Choices
from ..config.names import Norm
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


class Share(BaseModel):
    share: float
    ci95: Interval

    def __str__(self) -> str:
        return f"{self.share:.1%} [{100 * self.ci95[0]:.1f}, {100 * self.ci95[1]:.1f}]"


class Calibration(BaseModel):
    error: float  # the expected calibration error
    bins: list[tuple[float, float, int]]  # mean confidence, accuracy and images


class OpenSet(BaseModel):
    labelled: Share  # of the images of known classes: accepted, with the right label
    declined: Share  # of the strangers
    h_score: float  # the harmonic mean of the two


class Strangers(BaseModel):
    """Test images of classes that the model lacks."""

    n: int
    clean: OpenSet
    attacked: OpenSet  # known images are pushed to be wrong or declined, and strangers to be accepted


class Metrics(Record):
    format: int = 3
    n: int  # images of known classes or, without labels, all
    left_out: int
    eps: float
    norm: Norm = "linf"
    step: float
    restarts: int
    clean: float | None
    clean_ci95: Interval | None
    attacks: dict[str, Accuracy]
    worst_case: Accuracy
    checks: dict[str, Check]
    escalated: list[str] = []  # attacks that found more on a sample, and then joined the worst case on all images
    certified: Accuracy | None = None
    threshold: float = 0
    declined: Share | None = None  # of the n images
    calibration: Calibration | None = None
    strangers: Strangers | None = None

    @property
    def threat(self) -> Threat:
        return Threat(self.eps, self.norm)

    @property
    def shares(self) -> dict[str, float]:
        """Accuracies or, without labels, the shares of unchanged answers."""
        figures = (
            self.attacks | {"worst case": self.worst_case} | ({"certified": self.certified} if self.certified else {})
        )
        attacked = {name: figure.accuracy or figure.unchanged or 0.0 for name, figure in figures.items()}
        return attacked if self.clean is None else {"clean": self.clean} | attacked

    @property
    def remarks(self) -> list[str]:
        """What the table of shares leaves unsaid."""
        lines = []
        if self.escalated:
            lines.append(
                f"On a sample, {' and '.join(self.escalated)} found more, so the worst case has it on all images."
            )
        if self.certified and self.clean is not None:
            lines.append("Accuracy under the strongest possible attack lies between the certified and the worst case.")
        elif self.certified:
            lines.append("Certified answers provably cannot change. That is not accuracy: they may be wrong.")
        if self.threshold and self.declined:
            among = "the images" if self.clean is None else "the images of known classes"
            lines.append(f"The model declines {self.declined} of {among}, for a confidence under {self.threshold:.2f}.")
        if self.strangers:
            lines.append(f"{self.strangers.n:,} more images are of unknown classes, and count in the H-score alone.")
            for when, figures in (("Clean", self.strangers.clean), ("Under attack", self.strangers.attacked)):
                lines.append(
                    f"{when}: H-score {100 * figures.h_score:.1f}. {figures.labelled} of the known images get their "
                    f"label, and {figures.declined} of the strangers are declined."
                )
        if self.calibration:
            lines.append(f"Expected calibration error: {self.calibration.error:.3f}.")
        return lines

    @property
    def failures(self) -> list[str]:
        return [f"{check.claim}: failed. {check.detail}" for check in self.checks.values() if not check.passed]


class Teacher(BaseModel):
    n: int
    clean: Accuracy | None
    agreement: Share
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
    """With how the model was made. Outside the pipeline, its teacher and its source are not at hand."""

    choices: Choices | None = None
    duplicates: Duplicates | None = None
    teacher: Teacher | None = None
    source_held_out: Accuracy | None = None
    feature_distance: float
    warnings: list[str] = []
    setup: Protocol


class CurvePoint(BaseModel):
    step: int
    clean: float
    robust: float
    pseudo_labels: float


class Evidence(Record):
    KIND = "evidence"
    format: int = 3
    classes: list[str]
    over_eps: dict[str, list[tuple[float, float]]]  # of the student and the teacher: ε and robust accuracy
    curves: list[CurvePoint]
    histories: dict[str, History]
    sample: int
    hardware: str
