"""The one decoder: from an image file to the picture that a viewer shows, at the model's input size."""

import io
import os
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import batched, chain
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from ..config.schema import Ranges, Shape
from .depth import Extent, common_ranges, extent_of, in_eight_bits, sample_type, samples_of

Pixels = NDArray[np.uint8]

MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit would refuse a 200-megapixel phone photo
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors keep megabytes of history there
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of damaged metadata, which no viewer minds
register_heif_opener()

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
SUFFIXES = frozenset(
    f".{name}"
    for name in [
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "png",
        "webp",
        "tif",
        "tiff",
        "bmp",
        "gif",
        "ppm",
        "pgm",
        "pbm",
        "avif",
        "heic",
        "heif",
        "hif",
    ]
)
RESIZE_RULE = (
    "With Pillow: Image.draft(None, (3 * width // 2, 3 * height // 2)); ImageOps.exif_transpose; "
    "samples of over 8 bits scaled by `ranges`; transparency over white; convert to sRGB; "
    "resize to (width, height) with BILINEAR, without cropping; for one channel, convert to L; divide by 255."
)
JPEG_END = b"\xff\xd9"
PALE = 200  # content that is nowhere darker would vanish on white


class Header(NamedTuple):
    side: int  # the longer one
    extent: Extent | None  # where samples have over 8 bits


def _open(file: Path | IO[bytes]) -> Image.Image:
    image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def header_of(image: Path | Image.Image, known: Container[str | None] = ()) -> Header:
    if isinstance(image, Path):
        with _open(image) as opened:
            return header_of(opened, known)
    return Header(max(image.size), None if sample_type(image) in known else extent_of(image))


def headers_of(images: Iterable[Path | Image.Image], known: Container[str | None] = ()) -> list[Header]:
    """Of those that can be read. Samples of the `known` types are not looked at."""
    return [header for _, header in read_each(partial(header_of, known=known), images) if isinstance(header, Header)]


def ranges_of(headers: Iterable[Header]) -> Ranges:
    return common_ranges(header.extent for header in headers if header.extent)


@dataclass(frozen=True)
class Decoder:
    shape: Shape
    ranges: Ranges = field(default_factory=dict)  # a type that is not here spans what the image itself uses
    literal: bool = False  # as model files of format 1 hashed their images: no profile, always on white

    def __call__(self, image: Path | Image.Image) -> Pixels:
        if not isinstance(image, Path):
            return self._pixels(image)
        try:
            return self._read(image)
        except OSError:
            # A JPEG that lacks only its end marker has all its pixels, so bytes before a new marker change none.
            content = image.read_bytes()
            if not content.startswith(b"\xff\xd8"):
                raise
            first, second = (self._read(io.BytesIO(content + filler + JPEG_END)) for filler in (b"", b"\x55" * 4096))
            if not np.array_equal(first, second):
                raise
            return first

    def _read(self, file: Path | IO[bytes]) -> Pixels:
        with _open(file) as image:
            image.draft(
                None, (3 * self.shape[2] // 2, 3 * self.shape[1] // 2)
            )  # skips detail that the resize would drop
            return self._pixels(image, is_ours=True)

    def _pixels(self, image: Image.Image, is_ours: bool = False) -> Pixels:
        profile = None if self.literal else image.info.get("icc_profile")
        if (kind := sample_type(image)) and not (self.literal and image.mode.startswith("RGB")):
            samples = samples_of(image)
            span = self.ranges.get(kind) or common_ranges(filter(None, [extent_of(image, samples)]))[kind]
            image = in_eight_bits(image, samples, span, self.literal)
        elif not is_ours:
            image = image.copy()  # the caller's must not be turned
        image.load()
        with suppress(Exception):  # a damaged EXIF block raises many types, and a viewer shows the pixels as they lie
            ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = self._on_ground(image.convert("RGBA"))
        own_space = image.mode == "RGB" or (profile and image.mode in ("L", "CMYK"))
        resized = (image if own_space else image.convert("RGB")).resize(self.shape[:0:-1], Image.Resampling.BILINEAR)
        transform = profile and _to_srgb(profile, resized.mode)
        shown = transform.apply(resized) if transform else resized.convert("RGB")
        return np.asarray(shown.convert("L"))[None] if self.shape[0] == 1 else np.asarray(shown).transpose(2, 0, 1)

    def _on_ground(self, image: Image.Image) -> Image.Image:
        shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        clearest, most_solid = np.asarray(image.getchannel("A").getextrema())
        if not self.literal and clearest < most_solid and np.asarray(shown.convert("L")).min() > PALE:
            return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")
        return shown


@lru_cache(32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is sRGB's already, or is damaged or of another mode, which viewers ignore."""
    with suppress(ImageCms.PyCMSError, OSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" not in (own.profile.profile_description or "").lower():
            return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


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
