"""A prepared task, as the later stages read it."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ..config.schema import Kind, Workload
from ..errors import UserError
from ..files import fingerprint, read_json
from ..hardware import pick_device
from ..tensor_files import read_tensors
from .images import Shape
from .shards import ImageSet


@dataclass(frozen=True)
class TrainingData:
    """All that training is handed: the target's images come without labels, and no test split is opened."""

    source_name: str
    target_name: str
    kind: Kind
    protocol: str
    classes: list[str]
    input_shape: Shape
    source: ImageSet
    target: ImageSet
    seen: Tensor  # hashes of the training images that came from files

    @classmethod
    def open(cls, folder: Path) -> TrainingData:
        if not (folder / "task.json").is_file():
            raise UserError(f"{folder} holds no prepared task. Run `prepare` first, or `dvc repro`.")
        task = read_json(folder / "task.json")
        return cls(
            task["source"],
            task["target"],
            task["kind"],
            task["protocol"],
            task["classes"],
            tuple(task["input_shape"]),
            ImageSet.open(folder / "source_train"),
            ImageSet.open(folder / "target_train"),
            read_tensors(folder / "seen.safetensors", "hashes")[0]["seen"],
        )

    @property
    def workload(self) -> Workload:
        return Workload(len(self.target), pick_device().type == "cuda")

    def fingerprint(self) -> str:
        return fingerprint(self.kind, self.classes, self.source.fingerprint(), self.target.fingerprint())
