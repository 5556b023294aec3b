"""One file that holds a classifier whole: weights, architecture, class names and preprocessing."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ..config.choices import Choices
from ..config.intake import FORMAT_1, Intake
from ..config.names import Norm
from ..hardware import seeded
from ..records import Record, damaged
from .classifier import Architecture, Classifier


class ModelRecord(Record):
    KIND = "model"
    format: int = 3
    architecture: Architecture
    choices: Choices | None = None
    intake: Intake = FORMAT_1
    eps: float | None = None  # the budget that it trained against
    norm: Norm = "linf"
    threshold: Annotated[float, Field(ge=0, le=1)] = 0  # under this confidence it declines
    preprocessing: dict[str, Any] = {"resize": "bilinear", "crop": None, "range": [0, 1]}
    settings: dict[str, Any] = {}  # in the words of the release that wrote them; loading never needs them

    def setting(self, key: str, default: Any = None) -> Any:
        """By its dotted key."""
        value: Any = self.settings
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value


class Checkpoint(NamedTuple):
    model: Classifier
    record: ModelRecord
    seen: Tensor  # hashes of the image files that it trained on, so that no evaluation counts them


def save_model(path: Path, model: Classifier, seen: Tensor | None = None, **record: Any) -> None:
    tensors = model.state_dict() | ({"seen": seen} if seen is not None and len(seen) else {})
    record.setdefault("intake", Intake(ranges=model.ranges))
    ModelRecord(architecture=model.architecture, threshold=model.threshold, **record).write(path, tensors)


def read_checkpoint(path: Path) -> Checkpoint:
    record, tensors = ModelRecord.read(path)
    seen = tensors.pop("seen", torch.empty(0, dtype=torch.int64))
    try:
        with torch.device("meta"):  # a damaged record must not be able to ask for the machine's memory
            shapes = {name: tensor.shape for name, tensor in Classifier(record.architecture).state_dict().items()}
        if shapes != {name: tensor.shape for name, tensor in tensors.items()}:
            raise ValueError("the tensors have other names or shapes")
        with seeded(0, torch.device("cpu")):  # initial weights must not use up the caller's random numbers
            model = Classifier(record.architecture)
        model.load_state_dict(tensors)
        model.ranges, model.threshold = record.intake.ranges, record.threshold
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(path, f"its weights and record disagree: {error}") from None
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise damaged(path, "some weights are not finite")
    return Checkpoint(model.eval(), record, seen)


def load_model(path: str | PathLike[str]) -> Classifier:
    """A classifier of pixels in [0, 1], on the CPU and in eval mode, with `.classes` and `.input_shape`."""
    return read_checkpoint(Path(path)).model
