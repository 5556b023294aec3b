"""Preparing 12-megapixel JPEGs, beside torchvision's ImageFolder with as many workers."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

from ..config.schema import Data, Task
from ..data.prepare import Preparation
from ..progress import LOGGED
from .timing import OURS, comparison, in_turn

PHOTO_SIZE, SIDE = (4000, 3000), 224
PHOTOS_A_CORE = 24


def _write_photos(root: Path, count: int) -> None:
    """Smooth shapes under sensor-like noise, which compress to about the size of a phone's photos."""
    generator = np.random.default_rng(0)
    grain = Image.fromarray(generator.integers(0, 256, (*PHOTO_SIZE[::-1], 3), np.uint8))
    for index in range(count):
        shapes = Image.fromarray(generator.integers(0, 256, (60, 80, 3), np.uint8)).resize(
            PHOTO_SIZE, Image.Resampling.BILINEAR
        )
        folder = root / ("source", "target")[index % 2] / "ab"[index // 2 % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.blend(shapes, grain, 0.06).save(folder / f"{index}.jpg", quality=90)


def prepare_row(rounds: int) -> dict[str, Any]:
    from torchvision import datasets, transforms

    workers = os.cpu_count() or 1
    count = PHOTOS_A_CORE * min(workers, 8)
    with TemporaryDirectory() as scratch:
        photos = Path(scratch, "photos")
        _write_photos(photos, count)
        task = Task(name="bench", source=str(photos / "source"), target=str(photos / "target"))
        settings = Data(kind=None, size=SIDE, protocol="inductive")
        folder = datasets.ImageFolder(
            photos, transforms.Compose([transforms.Resize((SIDE, SIDE)), transforms.PILToTensor()])
        )

        def prepare() -> None:
            with TemporaryDirectory() as fresh:  # so that no round finds the images decoded
                Preparation(task, lambda _kind: settings, Path(fresh), LOGGED).write(Path(fresh, "prepared"))

        loader = DataLoader(folder, batch_size=4, num_workers=workers, persistent_workers=True)  # start-up is not timed
        contenders = {
            OURS: prepare,
            "ImageFolder": lambda: list(loader),
        }
        return comparison("prepare, 12-megapixel JPEGs", in_turn(contenders, rounds), count)
