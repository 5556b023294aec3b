"""`srouda_core.evaluate`: the attacks, checks and record of our own models, for anyone's."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..attacks.named import check_labels, threat_of
from ..config.params import shipped
from ..config.schema import Evaluate
from ..config.trees import merge, validate
from ..data import splits
from ..data.domains import Domain
from ..data.images import Decoder
from ..data.shards import ImageSet
from ..data.table import UNLABELLED
from ..errors import UserError, plain_os_errors
from ..models.classifier import Classifier, evaluating
from ..models.foreign import checked_batch, checked_images, device_of, in_our_terms
from ..progress import LOGGED, Progress
from .robustness import measure_robustness

SMALL_IMAGE, SMALL_SAMPLE, LARGE_SAMPLE = 64, 256, 32  # the checks take more images where they are small
IMAGE_KEYS, LABEL_KEYS = ("pixel_values", "images", "image"), ("labels", "label")


def _held(images: Tensor, labels: Tensor | None) -> ImageSet:
    if not len(images):
        raise UserError("There are no images to evaluate.")
    return ImageSet([images], None if labels is None else labels.cpu(), [])


def _parts(batch: Any) -> tuple[Tensor, Tensor | None]:
    if isinstance(batch, Mapping):
        keys = [next((key for key in known if key in batch), None) for known in (IMAGE_KEYS, LABEL_KEYS)]
        batch = [batch[key] for key in takewhile(bool, keys)]
    images, labels, *_ = [*batch, None, None] if isinstance(batch, tuple | list) else (batch, None)
    if isinstance(labels, int) or getattr(labels, "ndim", 1) == 0:  # a data set gives one image at a time
        images, labels = checked_images(images)[None], [labels]
    return (checked_images(images), None) if labels is None else checked_batch(images, labels)


def _spooled(batches: Iterable[Any], file: Path) -> ImageSet:
    """To disk, so that memory does not grow with the images, and every attack sees the same ones."""
    labels, shapes, count = [], set(), 0
    with file.open("wb") as spool:
        for images, own in map(_parts, batches):
            shapes.add(images.shape[1:])
            if len(shapes) > 1:
                raise UserError(f"The images differ in shape: {' and '.join(str(tuple(each)) for each in shapes)}.")
            spool.write(images.cpu().float().numpy().tobytes())
            count += len(images)
            labels += [] if own is None else [own.cpu()]
    pixels = (
        torch.from_numpy(np.memmap(file, np.float32, "c", shape=(count, *shapes.pop()))) if count else torch.empty(0)
    )
    return _held(pixels, torch.cat(labels) if labels else None)


def _of_folder(
    model: nn.Module, name: str, classes: Sequence[str] | None, size: int | None, scratch: Path, progress: Progress
) -> tuple[ImageSet, int]:
    """Also the number of classes that its names stand for."""
    configs = (getattr(part, "pretrained_cfg", {}) for part in model.modules())
    shape = getattr(model, "input_shape", None) or next(
        (each["input_size"] for each in configs if "input_size" in each), None
    )
    convolutions = (part.in_channels for part in model.modules() if isinstance(part, nn.Conv2d))
    if size:
        shape = (shape[0] if shape else 1 if next(convolutions, 3) == 1 else 3, size, size)
    if not shape:
        raise UserError("Give `size`, the side in pixels that the model takes.")
    classes = list(classes or getattr(model, "classes", ()))
    domain = Domain(name, "images", progress, classes)
    classes = classes or sorted(domain.classes())  # as torchvision's ImageFolder numbers them
    decoded = domain.decode(classes, {}, Decoder(tuple(shape), domain.ranges | getattr(model, "ranges", {})), scratch)
    chosen = splits.own_test(decoded)
    chosen = splits.labelled(decoded, np.ones(len(decoded.labels), bool) if chosen is None else chosen)
    decoded.write(
        scratch / "test", splits.in_content_order(decoded, chosen), bool((decoded.labels[chosen] != UNLABELLED).any())
    )
    return ImageSet.open(scratch / "test"), len(classes)


def evaluate(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    attacks: str | Sequence[str] = ("pgd20",),
    eps: float | str | None = None,
    *,
    norm: str = "linf",
    step: float = 0.25,
    restarts: int = 1,
    limit: int | None = None,
    sample: int | None = None,
    certify: bool = False,
    precision: str = "auto",
    classes: Sequence[str] | None = None,
    size: int | None = None,
    progress: Progress = LOGGED,
) -> dict[str, Any]:
    """Accuracy under attack, with intervals and checks, in the form of metrics.json. It runs where the model lies.

    `model` takes pixels in [0, 1]. `images` is a tensor or array with `labels`, a DataLoader, or a folder per class.
    A folder is resized to `size`, and `classes` names the model's logits. The model stays as it was.
    """
    threat, device = threat_of(eps, norm), device_of(model, images if isinstance(images, Tensor) else torch.empty(0))
    if precision not in ("auto", "bf16", "fp32"):
        raise UserError("precision must be auto, bf16 or fp32.")
    given: dict[str, Any] = {"attacks": attacks if isinstance(attacks, str) else list(attacks), "step": step}
    given |= {"restarts": restarts, "limit": limit, "sample": sample, "certify": certify}
    settings = validate(Evaluate, merge(shipped()["evaluate"] | {"sample": LARGE_SAMPLE}, given))

    def work(scratch: Path) -> dict[str, Any]:
        named = None
        if isinstance(images, str | PathLike):
            tested, named = _of_folder(model, fspath(images), classes, size, scratch, progress)
        elif isinstance(images, Tensor | np.ndarray):
            tested = _held(*_parts((images, labels)))
        elif labels is None and (isinstance(images, Iterable) or hasattr(images, "__getitem__")):
            tested = _spooled(images, scratch / "images")
        else:
            raise UserError("images must be a tensor or array with its labels, a DataLoader, or a folder.")
        probe = tested.batch(torch.arange(min(2, len(tested))), device).images
        if probe.dim() != 4:
            raise UserError(f"images must be N×C×H×W, not of {probe.dim()} dimensions.")
        ours, count = in_our_terms(model, probe)
        if named not in (None, count):
            raise UserError(
                f"The model has {count} classes, and {named} are named. Give `classes`, in the logits' order."
            )
        if tested.labels is not None:
            check_labels(tested.labels, count)
        small = {"sample": SMALL_SAMPLE} if sample is None and max(probe.shape[2:]) <= SMALL_IMAGE else {}
        chosen, threshold = settings.model_copy(update=small), model.threshold if isinstance(model, Classifier) else 0
        return measure_robustness(
            ours, tested, device, chosen, threat, progress, precision, threshold
        ).metrics.model_dump(mode="json")

    with plain_os_errors(), TemporaryDirectory() as scratch, torch.inference_mode(False), evaluating(model):
        metrics = work(Path(scratch))
        gc.collect()  # Windows deletes no file that is still mapped
    return metrics
