"""What training stores beside the checkpoints."""

from ..records import Record


class History(Record):
    format: int = 2
    steps: int = 0
    seconds: float = 0
    losses: dict[str, list[tuple[int, float]]] = {}  # for each, steps and the mean since the one before
    notes: list[str] = []
    hardware: str = ""
    second_opinion: float | None = None  # of a teacher: Cohen's κ with a probe that learnt from the source alone
    unfamiliar: float | None = None  # format 1 only: the share of the target that looked like no source class


class TrainingState(Record):
    KIND = "training state"
    index: int
    history: History


class Snapshot(Record):
    KIND = "snapshot"
    step: int


class Features(Record):
    KIND = "features"
    format: int = 2  # with the hash of each image
