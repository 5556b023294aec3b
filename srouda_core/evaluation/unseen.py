"""Evaluates a checkpoint outside the pipeline, on images that it did not train on."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch

from ..config.names import FIGURES
from ..config.params import Params
from ..data import splits
from ..data.domains import Decoded, Domain, check_space, content_hashes
from ..data.images import Decoder
from ..data.prepared import TaskRecord
from ..data.shards import ImageSet
from ..data.table import NONE_OF_THESE, STRANGER, UNLABELLED, as_text, matched
from ..errors import UserError
from ..models.checkpoint import Checkpoint, read_checkpoint
from ..progress import OnceEach, Progress
from . import gate
from .evidence import Evaluation, illustrated, measure, protocol_of, threat_for
from .records import Metrics


class Judgement(NamedTuple):
    metrics: Metrics
    other: Metrics | None
    findings: list[gate.Finding]
    evaluation: Evaluation | None  # for a report


def _decoded(checkpoint: Checkpoint, name: str, scratch: Path, progress: Progress) -> tuple[Decoded, splits.Mask]:
    """As this model reads the images, and which of them it trained on."""
    model, intake = checkpoint.model, checkpoint.record.intake
    domain = Domain(name, "--target", progress, model.classes)
    check_space(scratch, 2 * len(domain.table.rows) * int(np.prod(model.input_shape)))
    decoder = Decoder(model.input_shape, domain.ranges | intake.ranges)
    decoded = domain.decode(model.classes, intake.numbers, decoder, scratch)
    if intake.transductive:
        progress.note("The model is transductive: it has trained on its target's images, without their labels.")
    seen = domain.among(checkpoint.seen.numpy(), decoded, replace(decoder, literal=intake.literal), scratch)
    return decoded, seen & domain.is_users


def _write_unseen(checkpoints: Sequence[Checkpoint], name: str, scratch: Path, progress: Progress) -> None:
    progress = OnceEach(progress)  # each model reads the same files
    readings, trained = zip(*(_decoded(each, name, scratch, progress) for each in checkpoints), strict=True)
    if len({len(seen) for seen in trained}) > 1:
        raise UserError(f"The two models know different classes of {name}. Name a folder of images.")
    first, chosen = readings[0], splits.own_test(readings[0])
    chosen = np.ones(len(first.labels), bool) if chosen is None else chosen
    if (seen := chosen & np.any(trained, 0)).any():
        whose = "the model's" if len(checkpoints) == 1 else "a model's"
        progress.note(f"{name}: {seen.sum():,} image(s) were in {whose} training data, and are left out.")
    if not (chosen := chosen & ~seen).any():
        raise UserError(f"The model trained on every image of {name}. Name images that it has not seen.")
    indices = splits.in_content_order(first, splits.labelled(first, chosen))
    for number, decoded in enumerate(readings):
        decoded.write(scratch / f"test{number}", indices, bool((decoded.labels[indices] != UNLABELLED).any()))


def on_unseen_images[Result](
    checkpoints: Sequence[Checkpoint], name: str, work: Callable[..., Result], progress: Progress
) -> Result:
    """A domain's test split or, where it has none, all its images that no model trained on; a set for each model."""
    with TemporaryDirectory() as scratch:
        _write_unseen(checkpoints, name, Path(scratch), progress)
        result = work(*(ImageSet.open(Path(scratch, f"test{number}")) for number in range(len(checkpoints))))
        gc.collect()  # Windows deletes no file that is still mapped
    return result


def _for_both(images: ImageSet, task: TaskRecord, other: Checkpoint) -> list[ImageSet]:
    """Prepared test images, without those that the other model trained on, and in each model's classes."""
    if other.model.input_shape != task.input_shape or other.record.intake.literal:
        raise UserError("--target is needed: the other model reads images in another way.")
    if images.labels is None:
        return [images, images]
    seen = np.isin(np.concatenate([content_hashes(shard.numpy()) for shard in images.shards]), other.seen.numpy())
    ours, index = (
        images.labels.masked_fill(torch.from_numpy(seen), UNLABELLED),
        matched(task.classes, other.model.classes, "--against"),
    )
    theirs = torch.tensor([index.get(name, STRANGER) for name in task.classes])[ours.clamp(min=0)].where(
        ours >= 0, ours
    )
    return [ImageSet(images.shards, labels, images.digests) for labels in (ours, theirs)]


def evaluate_checkpoint(
    file: Path,
    target: str | None,
    data: Path,
    params: Params,
    progress: Progress,
    against: Path | None = None,
    required: Mapping[str, float] = {},
    illustrate: bool = False,
) -> Judgement:
    """On `target`, or else on the test split of the prepared task in `data`."""
    checkpoint, *others = checkpoints = [read_checkpoint(each) for each in filter(None, (file, against))]
    model, record = checkpoint.model, checkpoint.record
    settings = params.settings("digits" if model.input_shape[1] <= 64 else "photos")
    attacks = [*settings.evaluate.attacks, *sorted(required.keys() - {*FIGURES, *settings.evaluate.attacks})]
    wanted = {"attacks": attacks} | ({"certify": True} if "certified" in required else {})
    settings = settings.model_copy(update={"evaluate": settings.evaluate.model_copy(update=wanted)})
    threat = threat_for(record.model_copy(update={"eps": None}) if "eps" in params.overrides else record, settings)
    task = TaskRecord.read_json(data / "task.json") if (data / "task.json").is_file() else None
    task = task if task and (task.classes, task.input_shape) == (model.classes, model.input_shape) else None

    def work(*sets: ImageSet) -> Judgement:
        if (others or required) and any(images.labels is None for images in sets):
            raise UserError(
                f"A gate needs labelled images. Sort some into a folder per class or {NONE_OF_THESE}/, as in to-label/."
            )
        found, *old = (
            measure(each, images, settings, threat, progress) for each, images in zip(checkpoints, sets, strict=True)
        )
        findings = [*gate.floors(found.metrics, required), *(gate.comparison(found, old[0]) if old else ())]
        names = (
            (as_text(str(file)), as_text(target or ""), "target")
            if target or not task
            else (task.source, task.target, settings.evaluate.domain)
        )
        evaluation = (
            illustrated(checkpoint, found, protocol_of(record, *names), settings.evaluate.sample)
            if illustrate
            else None
        )
        return Judgement(found.metrics, old[0].metrics if old else None, findings, evaluation)

    if target is not None:
        return on_unseen_images(checkpoints, target, work, progress)
    if not task:
        raise UserError(f"--target is needed: no prepared test images of its own lie beside {file}.")
    images = ImageSet.open(data / f"{settings.evaluate.domain}_test")
    return work(*(_for_both(images, task, others[0]) if others else [images]))
