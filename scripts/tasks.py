"""Small adaptation tasks of the kinds that users bring. `tasks.py OUT [NAME...]` writes OUT/NAME/{source,target,test}.

`target` is flat and unlabelled, and shares no image with `test`. The public data sets are read from SROUDA_DATA.
"""

import os
import random
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from torchvision import datasets

DATA = Path(os.environ.get("SROUDA_DATA", "data"))
FONTS = Path(matplotlib.get_data_path(), "fonts/ttf")

type Items = Iterable[tuple[Image.Image, object]]
type Task = tuple[Items, Items, Items]

rng = np.random.default_rng(0)


def picture(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def smooth(side: int, knots: int) -> np.ndarray:
    """A random surface between about −1 and 1."""
    coarse = Image.fromarray(rng.uniform(-1, 1, (knots, knots)).astype(np.float32))
    return np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))


def drawn(draw: Callable[[str, bool], Image.Image], classes: Sequence[str], counts: Sequence[int]) -> list[Items]:
    """`draw` takes a class, and whether the image is of the target. `counts` are images a class."""
    return [[(draw(name, part > 0), name) for name in [*classes] * count] for part, count in enumerate(counts)]


def photos(folder: str, classes: Sequence[str], part: slice, side: int) -> Items:
    for name in classes:
        paths = sorted((DATA / folder / name).iterdir())
        random.Random(1).shuffle(paths)
        yield from ((Image.open(path).convert("RGB").resize((side, side)), name) for path in paths[part])


def letters() -> list[Items]:
    """Symbols, some of them each other's mirror images: print in the source, chalk on green in other fonts after."""

    def draw(letter: str, chalk: bool) -> Image.Image:
        faces = ["DejaVuSerif", "STIXGeneralBol", "cmtt10"] if chalk else ["DejaVuSans", "DejaVuSans-Bold", "cmr10"]
        font = ImageFont.truetype(FONTS / f"{rng.choice(faces)}.ttf", int(rng.integers(26, 36)))
        ink = Image.new("L", (48, 48))
        ImageDraw.Draw(ink).text(tuple(rng.uniform(21, 27, 2)), letter, 255, font, "mm")
        share = np.asarray(ink.rotate(rng.uniform(-8, 8), Image.Resampling.BILINEAR))[..., None] / 255
        if not chalk:
            return picture(255 * (1 - share).repeat(3, 2))
        board = np.array([40, 80, 60]) + 25 * smooth(48, 3)[..., None]
        return picture(board + share * (rng.uniform(190, 240) - board) + rng.normal(0, 6, (48, 48, 1)))

    return drawn(draw, "bdpqnuaekxzs", (100, 100, 30))


def weaves() -> list[Items]:
    """Textures that differ in direction and fineness alone; dim, tinted and unevenly lit in the target."""

    def draw(name: str, dim: bool) -> Image.Image:
        fineness, degrees = name.split("-")
        angle = np.radians(int(degrees) + rng.uniform(-5, 5))
        period = {"fine": 9, "coarse": 13}[fineness] * rng.uniform(0.94, 1.06)
        y, x = np.mgrid[:96, :96]
        wave = np.sin((x * np.cos(angle) + y * np.sin(angle)) * 2 * np.pi / period + rng.uniform(0, 7) + smooth(96, 4))
        if not dim:
            return picture(128 + 90 * wave[..., None].repeat(3, 2) + rng.normal(0, 5, (96, 96, 1)))
        lit = (110 + 45 * wave) * (1 + 0.3 * smooth(96, 3))
        return picture(lit[..., None] * np.array([1.1, 0.9, 0.7]) + rng.normal(0, 8, (96, 96, 3)))

    names = [f"{fineness}-{degrees}" for fineness in ("fine", "coarse") for degrees in (0, 30, 150, 90)]
    return drawn(draw, names, (60, 60, 30))


def unequal() -> Task:
    """MNIST to USPS, with classes that fall from 1,000 images to 20 in one domain and rise likewise in the other."""
    sizes = np.geomspace(1000, 20, 10).astype(int)

    def cut(digits: datasets.VisionDataset, most: np.ndarray) -> Items:
        labels = np.asarray(digits.targets)
        return [digits[int(index)] for digit in range(10) for index in np.flatnonzero(labels == digit)[: most[digit]]]

    usps = [datasets.USPS(DATA, train=train) for train in (True, False)]
    return cut(datasets.MNIST(DATA), sizes), cut(usps[0], sizes[::-1]), cut(usps[1], np.full(10, 80))


def gauges() -> list[Items]:
    """A needle at one of seven angles, 20° apart; in the target the dial is dark, blurred and has a glare."""

    def draw(degrees: str, night: bool) -> Image.Image:
        face, ink = ((25, 30, 45), (250, 150, 60)) if night else ((240, 240, 235), (20, 20, 20))
        image = Image.new("RGB", (160, 160), face)
        pen, centre, angle = (
            ImageDraw.Draw(image),
            rng.uniform(74, 86, 2),
            np.radians(int(degrees) + rng.uniform(-4, 4)),
        )
        pen.ellipse([*(centre - 66), *(centre + 66)], outline=ink, width=3)
        pen.line([*centre, *(centre + 58 * np.array([np.cos(angle), -np.sin(angle)]))], ink, int(rng.integers(6, 10)))
        if not night:
            return image
        return picture(np.asarray(image.filter(ImageFilter.GaussianBlur(2))) + 50 * smooth(160, 3).clip(0)[..., None])

    return drawn(draw, [str(degrees) for degrees in range(30, 151, 20)], (40, 60, 30))


def faded() -> Task:
    """Three dozen USPS digits a class in the source; MNIST in faint blue ink on stained, ruled paper in the target."""

    def on_paper(digit: Image.Image) -> Image.Image:
        paper = np.array([215, 200, 165]) + 25 * smooth(28, 4)[..., None]
        paper[int(rng.integers(9)) :: 9] -= 25
        return picture(paper - np.asarray(digit)[..., None] / 255 * np.array([120, 110, 40]))

    usps, mnist = datasets.USPS(DATA), datasets.MNIST(DATA, train=False)
    few = [usps[int(index)] for digit in range(10) for index in np.flatnonzero(np.equal(usps.targets, digit))[:36]]
    written = [(on_paper(mnist[index][0]), mnist[index][1]) for index in range(4000)]
    return few, written[:3000], written[3000:]


def icons() -> Task:
    """Cartoons of 56 px in the source, three dozen a class; photos as small in the target, which shows no guitar."""
    classes = ["elephant", "giraffe", "guitar", "house", "person"]
    shown = [name for name in classes if name != "guitar"]
    target, test = photos("pacs/photo", shown, slice(30, 100), 56), photos("pacs/photo", classes, slice(30), 56)
    return photos("pacs/cartoon", classes, slice(36), 56), target, test


def _without(absent: Sequence[int]) -> Task:
    mnist = datasets.MNIST(DATA)
    source = (mnist[index] for index in range(10_000) if mnist.targets[index] not in absent)
    return source, datasets.USPS(DATA), datasets.USPS(DATA, train=False)


def no_789() -> Task:
    """MNIST to USPS, where the source lacks three digits."""
    return _without((7, 8, 9))


def no_035() -> Task:
    """The same, with three others."""
    return _without((0, 3, 5))


def no_246() -> Task:
    return _without((2, 4, 6))


TASKS = {task.__name__: task for task in (letters, weaves, unequal, gauges, faded, icons, no_789, no_035, no_246)}

if __name__ == "__main__":
    for name in sys.argv[2:] or TASKS:
        rng = np.random.default_rng(0)
        for part, items in zip(("source", "target", "test"), TASKS[name](), strict=True):
            for number, (image, label) in enumerate(items):
                folder = Path(sys.argv[1], name, part, "" if part == "target" else str(label))
                folder.mkdir(parents=True, exist_ok=True)
                image.save(folder / f"{number:05}.png")
