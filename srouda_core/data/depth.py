"""Images with more than 8 bits a sample: the range that a sensor really fills, and their 8-bit picture."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ..config.schema import Ranges

Samples = NDArray[Any]

STRAY_PIXELS, STRAY_IMAGES = 1e-4, 0.02  # shares that may lie outside the range, such as dead pixels
FILLED = 0.5  # of a usual range, for it to be kept
OTHER_BYTE = {"B": "L", "L": "B", "N": "B"}  # Pillow runs on little-endian machines


class Extent(NamedTuple):
    sample_type: str
    low: float
    high: float


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _tag(image: Image.Image, tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def sample_type(image: Image.Image) -> str | None:
    """None for 8 bits or fewer."""
    if image.mode in ("RGB", "RGBA"):
        tiles = getattr(image, "tile", None)
        return "uint16" if tiles and _raw_mode(tiles[0])[:-1] in ("RGB;16", "RGBA;16", "RGBX;16") else None
    bits = _tag(image, ExifTags.Base.BitsPerSample)
    if image.mode.startswith("I;16"):
        return "uint12" if bits == (12,) else "uint16"
    return {"F": "float32", "I": "int16" if bits == (16,) else "int32"}.get(image.mode)


def samples_of(image: Any) -> Samples:
    """Pillow keeps the high byte of 16-bit colour, so the file is decoded once more with its bytes swapped."""
    if not image.mode.startswith("RGB"):
        return np.asarray(image)
    with Image.open(image.filename or image.fp) as high, Image.open(image.filename or image.fp) as low:
        for index, tile in enumerate(low.tile):
            swapped = _raw_mode(tile)[:-1] + OTHER_BYTE[_raw_mode(tile)[-1]]
            low.tile[index] = tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        return np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)


def _clear(image: Image.Image, samples: Samples) -> NDArray[np.bool_]:
    hidden = ~np.isfinite(samples) | (samples == np.asarray(image.info.get("transparency", np.nan)))
    return np.atleast_3d(hidden).all(2)


def extent_of(image: Image.Image, samples: Samples | None = None) -> Extent | None:
    if (kind := sample_type(image)) is None:
        return None
    samples = samples_of(image) if samples is None else samples
    shown = np.atleast_3d(samples)[~_clear(image, samples), :3]
    values = shown if shown.size else np.zeros(1)
    low, high = (
        np.quantile(values, STRAY_PIXELS, method="higher"),
        np.quantile(values, 1 - STRAY_PIXELS, method="lower"),
    )
    return Extent(kind, float(low), float(high))


def common_ranges(extents: Iterable[Extent]) -> Ranges:
    """For each type: from 0 to the next 2ᵏ − 1, or to 1, if the images fill half of that; else what they fill."""
    by_type, ranges = defaultdict(list), {}
    for extent in extents:
        by_type[extent.sample_type].append(extent)
    for kind, found in by_type.items():
        low = float(np.quantile([extent.low for extent in found], STRAY_IMAGES, method="lower"))
        high = float(np.quantile([extent.high for extent in found], 1 - STRAY_IMAGES, method="higher"))
        usual = 1 if kind == "float32" and high <= 1 else max(255, 2 ** int(abs(high)).bit_length() - 1)
        fills = low >= 0 and high - low >= FILLED * usual
        ranges[kind] = (0.0, float(usual)) if fills or high <= low else (low, high)
    return ranges


def in_eight_bits(image: Image.Image, samples: Samples, span: tuple[float, float], literal: bool) -> Image.Image:
    levels = np.nan_to_num((samples.astype(np.float64) - span[0]) / (span[1] - span[0])).clip(0, 1)
    if image.mode == "RGBA":
        levels[..., 3] = samples[..., 3] / 65535
    if not literal and _tag(image, ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        levels = 1 - levels
    picture = Image.fromarray((levels * 255).round().astype(np.uint8))
    if not literal and (clear := _clear(image, samples)).any():
        picture.putalpha(Image.fromarray(~clear))
    image.load()  # a TIFF turns itself upright now
    with suppress(Exception):  # a damaged EXIF block raises many types
        picture.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
    return picture
