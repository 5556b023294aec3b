"""What training stores beside the checkpoints."""

from ..records import Record


class History(Record):
    steps: int = 0
    seconds: float = 0
    losses: dict[str, list[tuple[int, float]]] = {}  # for each, steps and the mean since the one before
    notes: list[str] = []
    hardware: str = ""
    unfamiliar: float | None = None  # of a teacher: the share of the target that looks like no source class


class TrainingState(Record):
    KIND = "training state"
    index: int
    history: History


class Snapshot(Record):
    KIND = "snapshot"
    step: int


class Features(Record):
    KIND = "features"
