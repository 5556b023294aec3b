"""Labels for images, streamed."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ..data.domains import fitted
from ..data.folders import find_images
from ..data.images import Decoder, describe_failures, headers_of, ranges_of, read_each
from ..errors import UserError
from ..hardware import chunk_size, full_precision, pick_device
from ..models.checkpoint import load_model
from ..models.classifier import Classifier
from ..models.frozen import Frozen
from ..progress import LOGGED, Progress

type Picture = str | PathLike[str] | Image.Image | Tensor
type Found = Path | Image.Image | Tensor

STREAM_PART = 64


class Prediction(NamedTuple):
    path: Path | None  # None for an image that came from memory
    label: str  # empty where the model declines
    confidence: float
    nearest: str  # the best class


def each_image(images: Picture | Iterable[Picture], progress: Progress) -> Iterator[Found]:
    if isinstance(images, str | PathLike):
        if not (path := Path(images).expanduser()).exists():
            raise UserError(f"{path} does not exist. Name image files or folders.")
        yield from find_images(path, progress) if path.is_dir() else [path]
    elif isinstance(images, Image.Image) or (isinstance(images, Tensor) and images.dim() < 4):
        yield images
    elif isinstance(images, Iterable) and not hasattr(images, "__array_interface__"):
        for image in images:
            yield from each_image(image, progress)
    else:
        raise UserError(f"images must be paths, PIL images or tensors, not {type(images).__name__}.")


def _decoded(images: Iterable[Found], model: Classifier, whole: bool) -> Iterator[tuple[Found, Tensor | Exception]]:
    """A sample type that training never saw gets its range from all the images or, of a stream, from the first."""
    ranges = model.ranges
    for part in [list(images)] if whole else batched(images, STREAM_PART, strict=False):
        pictures = [image for image in part if not isinstance(image, Tensor)]
        ranges = ranges_of(headers_of(pictures, known=ranges)) | ranges
        yield from read_each(partial(_pixels, decoder=Decoder(model.input_shape, ranges)), part)


def _pixels(image: Found, decoder: Decoder) -> Tensor:
    if not isinstance(image, Tensor):
        return torch.tensor(decoder(image)) / 255
    pixels = image.detach().cpu() / (255 if image.dtype == torch.uint8 else 1)
    if pixels.dim() != 3 or len(pixels) not in (1, 3) or not 0 <= pixels.min() <= pixels.max() <= 1:
        raise UserError("a tensor must be C×H×W or N×C×H×W with 1 or 3 channels, and uint8 or floats in [0, 1]")
    return fitted(pixels[None].float(), decoder.shape)[0]


def ranked(
    model: Classifier | str | PathLike[str],
    images: Picture | Iterable[Picture],
    top: int,
    device: str | None = None,
    progress: Progress = LOGGED,
) -> Iterator[tuple[Prediction, list[tuple[str, float]]]]:
    """Each row with its `top` best classes and their probabilities."""
    where, failures = pick_device(device), []
    own = (deepcopy(model) if isinstance(model, torch.nn.Module) else load_model(model)).to(where).eval()
    probe = torch.linspace(0, 1, 2, device=where).view(2, 1, 1, 1).expand(2, *own.input_shape)
    frozen = Frozen(own, torch.float32, probe)
    decoded = _decoded(each_image(images, progress), own, isinstance(images, str | PathLike | Sequence))
    for group in batched(enumerate(decoded), 2 * chunk_size(probe), strict=False):
        good = []
        for number, (image, pixels) in group:
            path = image if isinstance(image, Path) else None
            if isinstance(pixels, Exception):
                failures.append((path or f"image {number}", pixels))
            else:
                good.append((path, pixels))
        if good:
            with torch.no_grad(), full_precision(where):
                probabilities = frozen(torch.stack([pixels for _, pixels in good]).to(where)).softmax(1)
            shares, places = probabilities.topk(min(top, len(own.classes)))
            for (path, _), indices, confidences in zip(good, places.tolist(), shares.tolist(), strict=True):
                best = [(own.classes[index], share) for index, share in zip(indices, confidences, strict=True)]
                nearest, confidence = best[0]
                yield Prediction(path, nearest if confidence >= own.threshold else "", confidence, nearest), best
    if failures:
        raise UserError(
            f"{len(failures):,} image(s) could not be read, and have no label:\n{describe_failures(failures)}"
        )


def predict(
    model: Classifier | str | PathLike[str],
    images: Picture | Iterable[Picture],
    *,
    device: str | None = None,
    progress: Progress = LOGGED,
) -> Iterator[Prediction]:
    """A row for each image, in order and in fp32. `images` are files, folders, PIL images or tensors.

    Images that cannot be read are passed over, and named in a UserError after the last row.
    """
    return (row for row, _ in ranked(model, images, 1, device, progress))
