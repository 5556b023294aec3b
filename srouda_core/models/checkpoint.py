"""One file that holds a classifier whole: weights, architecture, class names and preprocessing."""

from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import UserError
from ..hardware import seeded
from ..tensor_files import read_tensors, write_tensors
from .classifier import Architecture, Classifier

PREPROCESSING = {"resize": "bilinear", "crop": None, "range": [0, 1]}


class Checkpoint(NamedTuple):
    model: Classifier
    seen: Tensor  # hashes of the image files that it trained on, so that no evaluation counts them
    eps: float | None  # the budget that it trained against


def save_model(
    path: Path, model: Classifier, settings: dict[str, Any], seen: Tensor | None = None, eps: float | None = None
) -> None:
    """The settings ride along for people to read; loading never parses them."""
    tensors = model.state_dict() | ({"seen": seen} if seen is not None and len(seen) else {})
    record = {
        "architecture": asdict(model.architecture),
        "preprocessing": PREPROCESSING,
        "settings": settings,
        "eps": eps,
    }
    write_tensors(path, "model", tensors, **record)


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, record = read_tensors(path, "model")
    seen = tensors.pop("seen", torch.empty(0, dtype=torch.int64))
    try:
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in record["architecture"].items()
        }
        with seeded(0, torch.device("cpu")):  # initial weights must not use up the caller's random numbers
            model = Classifier(Architecture(**fields))
        model.load_state_dict(tensors)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"{path} is damaged: its weights and record disagree ({reason}). Copy it again.") from None
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"{path} is damaged: some weights are not finite. Copy it again.")
    return Checkpoint(model.eval(), seen, record.get("eps"))


def load_model(path: str | PathLike[str]) -> Classifier:
    """A classifier of pixels in [0, 1], on the CPU and in eval mode, with `.classes` and `.input_shape`."""
    return read_checkpoint(Path(path)).model
