"""Each odd file decodes to the picture of its plain twin."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from support import QUICK_SETTINGS, linear_profile, photo, pixels, prepared

from srouda_core import adapt, predict
from srouda_core.data.images import Decoder, headers_of, ranges_of

SHAPE = (3, 32, 32)


def decoded(image, name, **options):
    image.save(name, **options)
    return Decoder(SHAPE)(Path(name)).astype(int)


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


def long_note():
    note = PngImagePlugin.PngInfo()
    note.add_text("history", "edit " * 1_000_000, zip=True)
    return note


@pytest.mark.parametrize(
    ("name", "make", "loss"),
    [
        ("a.JPG", lambda image: (image, {"quality": 95}), 2),
        ("a.jpeg", turned, 3),
        ("a.png", turned, 0),
        ("a.tiff", turned, 0),
        ("a.jpg", lambda image: (image.convert("CMYK"), {"quality": 95}), 2),
        ("a.tif", lambda image: (image.convert("CMYK"), {}), 0),
        ("a.webp", lambda image: (image, {"lossless": True}), 0),
        ("a.avif", lambda image: (image, {"quality": 95}), 2),
        ("a.heic", lambda image: (image, {"quality": 95}), 2),
        ("a.avif", turned, 4),
        ("a.png", lambda image: (image, {"pnginfo": long_note()}), 0),
        ("a.jpg", lambda image: (image, {"quality": 95, "exif": b"Exif\0\0MM\0*\xff\xff\xff\xff"}), 2),
        ("a.png", lambda image: (image, {"exif": b"Exif\0\0no header"}), 0),
        ("a.png", lambda image: (image, {"icc_profile": b"no profile"}), 0),
        ("a.bmp", lambda image: (image, {}), 0),
        ("a.png", lambda image: (image.convert("RGBA"), {}), 0),
        ("a.png", lambda image: (image.quantize(256), {}), 4),
    ],
)
def test_odd_files_show_their_clean_twins_picture(name, make, loss):
    image, options = make(photo(0))
    assert np.abs(decoded(image, name, **options) - decoded(photo(0), "clean.png")).mean() <= loss


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
def test_sixteen_bits_are_scaled(name):
    grey = photo(0).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert (decoded(deep, name) == decoded(grey.convert("RGB"), "clean.png")).all()


def test_transparency_shows_as_white():
    assert (decoded(Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "clear.png") == 255).all()


def grey():
    levels = np.asarray(photo(0).convert("L"), float)
    return ((levels - levels.min()) * 255 / np.ptp(levels)).round().astype(np.uint8)


def is_plain(found, levels=None, loss=1):
    return np.abs(found - decoded(Image.fromarray(grey() if levels is None else levels), "plain.png")).max() <= loss


@pytest.mark.parametrize(
    ("dtype", "factor", "offset"),
    [
        ("u2", 16, 0),
        ("u2", 4, 0),
        ("u2", 1, 0),
        ("u2", 8, 30_000),
        ("i4", 1, 0),
        ("i4", 16, -1024),
        ("i4", 65793, 0),
        ("f4", 1 / 255, 0),
        ("f4", 1, 0),
        ("f4", 1.3 / 255, 0),
        ("f4", 2 / 255, -1),
    ],
)
def test_deep_samples_are_scaled_by_the_range_that_they_fill(dtype, factor, offset):
    deep = (grey().astype(float) * factor + offset).astype(dtype)
    assert is_plain(decoded(Image.fromarray(deep), "deep.tif"), loss=2)


def test_a_dead_pixel_does_not_widen_the_range():
    deep = grey().astype(np.uint16) * 16
    deep[0, 0] = 65535
    Image.fromarray(deep).save("deep.png")
    assert ranges_of(headers_of([Path("deep.png")])) == {"uint16": (0, 4095)}


def write_tiff(name, data, shape, bits, photometric=1):
    channels = shape[2] if len(shape) > 2 else 1
    tags = {
        256: shape[1],
        257: shape[0],
        258: bits,
        259: 1,
        262: photometric,
        273: 122,
        277: channels,
        278: shape[0],
        279: len(data),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    Path(name).write_bytes(b"II*\0\x08\0\0\0\x09\0" + entries + bytes(4) + data)
    return Decoder(SHAPE)(Path(name)).astype(int)


def test_packed_twelve_bits_and_white_at_zero():
    first, second = (grey().astype(np.uint32) * 16).reshape(-1, 2).T
    packed = np.stack([first >> 4, (first & 15) << 4 | second >> 8, second & 255], 1).astype(np.uint8)
    assert is_plain(write_tiff("packed.tif", packed.tobytes(), grey().shape, 12))
    negative = (255 - grey()).astype("<u2") * 257
    assert is_plain(write_tiff("negative.tif", negative.tobytes(), grey().shape, 16, photometric=0))


@pytest.mark.parametrize("factor", [16, 257])
def test_colour_of_sixteen_bits_keeps_its_low_byte(factor):
    levels = np.dstack([grey(), 255 - grey(), grey() // 2])
    deep = levels.astype(np.uint16) * factor
    assert is_plain(write_tiff("deep.tif", deep.astype("<u2").tobytes(), deep.shape, 16, photometric=2), levels)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep))
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", *deep.shape[1::-1], 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND")
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    Path("deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    assert is_plain(Decoder(SHAPE)(Path("deep.png")), levels)


def test_a_transparent_level_of_deep_grey_shows_as_white():
    deep, shown = grey().astype(np.uint16) * 257, grey()
    deep[:30], shown[:30] = 1, 255
    assert is_plain(decoded(Image.fromarray(deep), "deep.png", transparency=1), shown)


def test_a_colour_profile_is_applied():
    linear = Image.new("RGB", (8, 8), (55, 55, 55))
    expected = 255 * (1.055 * (55 / 255) ** (1 / 2.4) - 0.055)
    assert decoded(linear, "a.png", icc_profile=linear_profile()).mean() == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(("ink", "ground"), [(255, 0), (235, 0), (0, 255), (150, 255)])
def test_strokes_on_a_transparent_ground_stay_visible(ink, ground):
    image = Image.new("RGBA", (32, 32), (ink, ink, ink, 0))
    image.paste((ink, ink, ink, 255), (8, 8, 24, 24))
    assert decoded(image, "a.png")[0, [0, 16], [0, 16]].tolist() == [ground, ink]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(progressive):
    noisy = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8))
    whole, size = decoded(noisy, "a.jpg", progressive=progressive), Path("a.jpg").stat().st_size
    os.truncate("a.jpg", size - 2)
    assert (Decoder(SHAPE)(Path("a.jpg")) == whole).all()
    os.truncate("a.jpg", size - 100)
    with pytest.raises(OSError):
        Decoder(SHAPE)(Path("a.jpg"))


def deepened(folder, name, convert):
    for file in folder.glob("*/*.png"):
        Path(name, file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(convert(np.asarray(Image.open(file)))).save(Path(name, file.parent.name, f"{file.stem}.tif"))
    return name


def test_a_domain_has_one_range_which_the_model_keeps(folders):
    source, target = folders
    dim = next(target.glob("one/*"))
    Image.open(dim).point(lambda level: level // 4).save(dim)
    deep = deepened(target, "deep", lambda levels: (levels * (4095 / 255)).round().astype(np.uint16))
    plain, scaled = (prepared(source, each, "data")[0]["target_train"] for each in (target, deep))
    assert (pixels(plain) == pixels(scaled)).all()

    model = adapt(source, deep, settings=QUICK_SETTINGS).model
    assert model.ranges == {"uint16": (0, 4095)}
    assert next(predict(model, Path(deep, "one", f"{dim.stem}.tif")))[1:] == next(predict(model, dim))[1:]
    unseen_type = deepened(target, "floats", lambda levels: levels.astype(np.float32))
    assert [row[1:] for row in predict(model, unseen_type)] == [row[1:] for row in predict(model, target)]
