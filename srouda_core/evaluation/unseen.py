"""Evaluates a checkpoint outside the pipeline, on images that it did not train on."""

import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..config.params import Params
from ..data import splits
from ..data.domains import Decoded, Domain, check_space, content_hashes
from ..data.images import Decoder
from ..data.prepared import TaskRecord
from ..data.shards import ImageSet
from ..data.table import UNLABELLED
from ..errors import UserError
from ..models.checkpoint import Checkpoint, read_checkpoint
from ..progress import Progress
from .evidence import evaluate_model
from .records import Metrics


def _trained_on(
    checkpoint: Checkpoint, domain: Domain, decoded: Decoded, decoder: Decoder, scratch: Path
) -> splits.Mask:
    seen = np.isin(decoded.hashes, checkpoint.seen.numpy())
    if checkpoint.record.format == 1:
        literal = domain.pixels(replace(decoder, literal=True), scratch)
        seen |= np.isin(content_hashes(literal), checkpoint.seen.numpy())
    return seen


def _write_unseen(checkpoint: Checkpoint, name: str, scratch: Path, progress: Progress) -> None:
    model, intake = checkpoint.model, checkpoint.record.intake
    domain = Domain(name, "--target", progress, model.classes)
    check_space(scratch, 2 * len(domain.table.rows) * int(np.prod(model.input_shape)))
    decoder = Decoder(model.input_shape, domain.ranges | intake.ranges)
    decoded = domain.decode(model.classes, intake.numbers, decoder, scratch)
    chosen = splits.own_test(decoded)
    chosen = np.ones(len(decoded.labels), bool) if chosen is None else chosen
    if domain.is_users:
        if (seen := chosen & _trained_on(checkpoint, domain, decoded, decoder, scratch)).any():
            progress.note(f"{name}: {seen.sum():,} image(s) were in the model's training data, and are left out.")
        chosen &= ~seen
    if not chosen.any():
        raise UserError(f"The model trained on every image of {name}. Name images that it has not seen.")
    if intake.transductive:
        progress.note("The model is transductive: it has trained on its target's images, without their labels.")
    indices = splits.in_content_order(decoded, splits.labelled(decoded, chosen))
    decoded.write(scratch / "test", indices, bool((decoded.labels[indices] != UNLABELLED).any()))


def on_unseen_images[Result](
    checkpoint: Checkpoint, name: str, work: Callable[[ImageSet], Result], progress: Progress
) -> Result:
    """A domain's test split or, where it has none, all its images that the model did not train on."""
    with TemporaryDirectory() as scratch:
        _write_unseen(checkpoint, name, Path(scratch), progress)
        result = work(ImageSet.open(Path(scratch, "test")))
        gc.collect()  # Windows deletes no file that is still mapped
    return result


def evaluate_checkpoint(file: Path, target: str | None, data: Path, params: Params, progress: Progress) -> Metrics:
    """On `target`, or else on the test split of the prepared task in `data`."""
    checkpoint = read_checkpoint(file)
    model, eps = checkpoint.model, None if "eps" in params.overrides else checkpoint.record.eps
    settings = params.settings("digits" if model.input_shape[1] <= 64 else "photos")

    def work(images: ImageSet) -> Metrics:
        return evaluate_model(model, images, settings, eps, progress)

    if target is not None:
        return on_unseen_images(checkpoint, target, work, progress)
    task = TaskRecord.read_json(data / "task.json") if (data / "task.json").is_file() else None
    if not task or (task.classes, task.input_shape) != (model.classes, model.input_shape):
        raise UserError(f"--target is needed: no prepared test images of its own lie beside {file}.")
    return work(ImageSet.open(data / f"{settings.evaluate.domain}_test"))
