"""A prepared task, as the later stages read it."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ..config.schema import Kind, Shape, Workload
from ..files import fingerprint
from ..hardware import pick_device
from ..records import Record
from .shards import ImageSet


class TaskRecord(Record):
    """What training may know. It says nothing about the target's labels."""

    source: str
    target: str
    kind: Kind
    protocol: str
    classes: list[str]
    input_shape: Shape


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

    @classmethod
    def open(cls, folder: Path) -> TrainingData:
        task, (_, hashes) = TaskRecord.read_json(folder / "task.json"), HashesRecord.read(folder / "seen.safetensors")
        source, target = (ImageSet.open(folder / f"{domain}_train") for domain in ("source", "target"))
        return cls(task.kind, task.classes, task.input_shape, source, target, hashes["seen"])

    @property
    def workload(self) -> Workload:
        return Workload(len(self.target), pick_device().type == "cuda")

    def fingerprint(self) -> str:
        return fingerprint(self.kind, self.classes, self.source.fingerprint(), self.target.fingerprint())
