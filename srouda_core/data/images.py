"""Decodes image files to the picture that a viewer shows, at the model's input size."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ..config.schema import Shape

Pixels = NDArray[np.uint8]

MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit would refuse a 200-megapixel phone photo

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
SUFFIXES = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm")
)
RESIZE_RULE = (
    "With Pillow: Image.draft(None, (3 * width // 2, 3 * height // 2)); ImageOps.exif_transpose; "
    "transparency over white; convert to RGB; resize to (width, height) with BILINEAR, without cropping; "
    "for one channel, convert to L; divide by 255."
)


def _open(path: Path) -> Image.Image:
    image = Image.open(path, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def longer_side(path: Path) -> int:
    with _open(path) as image:
        return max(image.size)


def decode(path: Path, shape: Shape) -> Pixels:
    _, height, width = shape
    with _open(path) as image:
        image.draft(None, (3 * width // 2, 3 * height // 2))  # JPEG can skip detail that the resize would drop
        ImageOps.exif_transpose(image, in_place=True)
        return pixels_of(image, shape)


def pixels_of(image: Image.Image, shape: Shape) -> Pixels:
    resized = _as_rgb(image).resize(shape[:0:-1], Image.Resampling.BILINEAR)
    return np.asarray(resized.convert("L"))[None] if shape[0] == 1 else np.asarray(resized).transpose(2, 0, 1)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        levels = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not (levels.min() >= 0 and levels.max() <= 1):
            raise ValueError("its pixel values have no standard range; save it with 8 or 16 unsigned bits")
        image = Image.fromarray((levels * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_each[Item, Result](
    read: Callable[[Item], Result], paths: Iterable[Item]
) -> Iterator[tuple[Item, Result | Exception]]:
    """Reads on all cores, in order and a bounded number at a time. A file that fails gives its error."""

    def attempt(group: Iterable[Item]) -> list[tuple[Item, Result | Exception]]:
        results: list[tuple[Item, Result | Exception]] = []
        for path in group:
            try:
                results.append((path, read(path)))
            except Exception as error:  # Pillow's decoders raise many types on damaged files
                results.append((path, error))
        return results

    workers = os.process_cpu_count() or 1
    with ThreadPoolExecutor(workers) as pool:
        yield from chain.from_iterable(pool.map(attempt, batched(paths, 8, strict=False), buffersize=4 * workers))


def describe_failures(failures: Iterable[tuple[object, Exception]]) -> str:
    def reason(error: Exception) -> str:
        return "empty, or not an image" if isinstance(error, UnidentifiedImageError) else str(error)

    return "\n".join(f"  {path}: {reason(error)}" for path, error in failures)
