"""A prepared task, as the later stages read it."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from ..config.intake import FORMAT_1, Intake
from ..config.schema import Kind, Shape, Workload
from ..files import file_fingerprint, fingerprint
from ..hardware import pick_device
from ..records import Record
from .shards import ImageSet

START = "start.safetensors"


class Duplicates(BaseModel):
    found: int  # images that are copies or near-copies of another
    across: int  # test images of which one trains, since the split was not ours to make

    @property
    def sentence(self) -> str:
        found = f"{self.found:,} image(s) are copies or near-copies of another."
        if not self.across:
            return f"{found} None of them lies across the split."
        return f"{found} {self.across:,} test image(s) have one in training, which may flatter the figures."


class TaskRecord(Record):
    """What training may know. It says nothing about the target's labels."""

    format: int = 3
    source: str
    target: str
    kind: Kind
    protocol: str
    classes: list[str]
    input_shape: Shape
    intake: Intake = FORMAT_1
    duplicates: Duplicates | None = None
    start: str | None = None  # the fingerprint of an earlier model, whose copy lies beside
    new_share: float = 1  # of a domain's training images, which that model has not seen


class HashesRecord(Record):
    KIND = "hashes"


@dataclass(frozen=True)
class TrainingData:
    """All that training is handed: the target's images come without labels, and no test split is opened."""

    kind: Kind
    classes: list[str]
    input_shape: Shape
    source: ImageSet
    target: ImageSet
    seen: Tensor  # hashes of the training images that came from files
    intake: Intake = field(default_factory=Intake)
    start: Path | None = None
    new_share: float = 1

    @classmethod
    def open(cls, folder: Path) -> TrainingData:
        task, (_, hashes) = TaskRecord.read_json(folder / "task.json"), HashesRecord.read(folder / "seen.safetensors")
        source, target = (ImageSet.open(folder / f"{domain}_train") for domain in ("source", "target"))
        start = (folder / START if task.start else None, task.new_share)
        return cls(task.kind, task.classes, task.input_shape, source, target, hashes["seen"], task.intake, *start)

    @property
    def workload(self) -> Workload:
        return Workload(len(self.target), pick_device().type == "cuda")

    @property
    def class_sizes(self) -> Tensor:
        assert self.source.labels is not None
        return self.source.labels.bincount(minlength=len(self.classes)).float()

    def fingerprint(self) -> str:
        parts = self.source.fingerprint(), self.target.fingerprint(), self.start and file_fingerprint(self.start)
        return fingerprint(self.kind, self.classes, self.intake, parts)
