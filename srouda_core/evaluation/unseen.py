"""Evaluates a checkpoint outside the pipeline, on images that it did not train on."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..config.params import Params
from ..data import splits
from ..data.domains import UNLABELLED, Domain, check_space
from ..data.prepared import TaskRecord
from ..data.shards import ImageSet
from ..errors import UserError
from ..models.checkpoint import Checkpoint, read_checkpoint
from ..progress import Progress
from .evidence import evaluate_model
from .records import Metrics


def unseen_images(checkpoint: Checkpoint, name: str, scratch: Path, progress: Progress) -> ImageSet:
    """A named domain's test split, or all images of a folder or list that the model did not train on."""
    model = checkpoint.model
    domain = Domain(name, "--target", progress, model.classes)
    check_space(scratch, 2 * len(domain.listing.paths) * int(np.prod(model.input_shape)))
    decoded = domain.decode(model.classes, model.input_shape, scratch)
    if domain.is_users:
        indices = splits.without(decoded, checkpoint.seen.numpy())
        if trained_on := len(decoded.labels) - len(indices):
            progress.note(f"{name}: {trained_on:,} image(s) were in the model's training data, and are left out.")
    else:
        indices = splits.held_out(decoded)
    labelled = indices[decoded.labels[indices] != UNLABELLED]
    if not len(indices):
        raise UserError(f"The model trained on every image of {name}. Name images that it has not seen.")
    decoded.write(scratch / "test", labelled if len(labelled) else indices, bool(len(labelled)))
    return ImageSet.open(scratch / "test")


def evaluate_checkpoint(file: Path, target: str | None, data: Path, params: Params, progress: Progress) -> Metrics:
    """On `target`, or else on the test split of the prepared task in `data`."""
    checkpoint = read_checkpoint(file)
    model, eps = checkpoint.model, None if "eps" in params.overrides else checkpoint.record.eps
    settings = params.settings("digits" if model.input_shape[1] <= 64 else "photos")
    with TemporaryDirectory() as scratch:
        if target is not None:
            images = unseen_images(checkpoint, target, Path(scratch), progress)
        else:
            task = TaskRecord.read_json(data / "task.json") if (data / "task.json").is_file() else None
            if not task or (task.classes, task.input_shape) != (model.classes, model.input_shape):
                raise UserError(f"--target is needed: no prepared test images of its own lie beside {file}.")
            images = ImageSet.open(data / f"{settings.evaluate.domain}_test")
        return evaluate_model(model, images, settings, eps, progress)
