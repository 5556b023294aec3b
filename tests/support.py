import json
import os
import struct
import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageDraw
from safetensors.torch import load_file
from typer.testing import CliRunner

from srouda_core.config.params import Params
from srouda_core.config.schema import Task
from srouda_core.config.trees import overrides_of, parse_assignments
from srouda_core.data.named import NAMED
from srouda_core.data.prepare import Preparation
from srouda_core.data.prepared import TrainingData
from srouda_core.data.shards import ImageSet
from srouda_core.progress import Progress
from stages.app import app

ROOT = Path(__file__).parent.parent
CLI = [sys.executable, str(ROOT / "cli.py")]
QUICK_VALUES = [
    "pretrain.measure=false",
    "pretrain.steps=3",
    "self_train.steps=3",
    "pretrain.batch=8",
    "self_train.batch=8",
    "evaluate.sample=8",
]
QUICK_SETTINGS = parse_assignments([*QUICK_VALUES, "self_train.snapshots=1"])
QUICK = [word for value in [*QUICK_VALUES, "self_train.snapshots=1"] for word in ("--set", value)]


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def shell(*command, cwd=None, status=0, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run([str(word) for word in command], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


class Notes(Progress):
    def __init__(self):
        self.text = ""

    def note(self, text, level=None):
        self.text += text + "\n"


class Interrupting(Notes):
    """Stops the named loop once, at its third step."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def task(self, name, total, done=0):
        steps = count(1)

        def advance(_amount):
            if name == self.name and next(steps) == 3:
                self.name = None
                raise KeyboardInterrupt

        return nullcontext(advance)


def parse_overrides(assignments):
    return overrides_of({}, parse_assignments(assignments))


def read_json(path):
    return json.loads(Path(path).read_text())


def settings_with(*assignments, kind="digits"):
    return Params.load(overrides=parse_overrides(assignments)).settings(kind)


def metrics_of(folder):
    return read_json(folder / "metrics.json")


def same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@cache
def digits():
    return NAMED["optdigits"].read()[0]


def write_digit_folder(folder, start, names=("zero", "one", "two"), count=12):
    images, labels = (array[start:] for array in digits())
    for label, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for number, image in enumerate(images[labels == label][:count]):
            Image.fromarray(image[0]).save(folder / name / f"{label}-{number}.png")
    return folder


def photo(seed, size=(120, 90)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def prepared(source, target, out, *assignments, target_test=None):
    """The splits by name, and the notes."""
    task, notes = Task(name="t", source=str(source), target=str(target), target_test=target_test), Notes()
    Preparation(task, lambda kind: settings_with(*assignments, kind=kind).data, Path("cache"), notes).write(Path(out))
    splits = ("source_train", "source_test", "target_train", "target_test")
    return {name: ImageSet.open(Path(out, name)) for name in splits}, notes.text


def pixels(images):
    return torch.cat(images.shards)


def whole(images):
    batch = images.batch(torch.arange(len(images)), torch.device("cpu"))
    return batch.images, batch.labels


def small_task(count=48):
    images, labels = (torch.tensor(array) for array in digits())
    images = images.repeat_interleave(4, 2).repeat_interleave(4, 3)
    source, target = ImageSet.of(images[:count], labels[:count]), ImageSet.of(images[count : 2 * count])
    return TrainingData("digits", list("0123456789"), (1, 32, 32), source, target, torch.empty(0))


def linear_profile():
    """An ICC profile with sRGB's primaries, whose values are linear in light."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    curve = profile.index(b"para")
    profile[curve + 8 : curve + 16] = struct.pack(">HHI", 0, 0, 1 << 16)  # y = x to the power of 1
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "flat".encode("utf-16-be"))


def drawn_task(draw, classes, count=40):
    """`draw(pen, name, random, in_target)` paints a 32 px image, or returns one."""
    random, sets = np.random.default_rng(0), []
    for in_target in (False, True):
        images = []
        for name in classes * count:
            image = Image.new("RGB", (32, 32), "white")
            images.append(np.asarray(draw(ImageDraw.Draw(image), name, random, in_target) or image))
        sets.append(torch.tensor(np.stack(images)).permute(0, 3, 1, 2).contiguous())
    source = ImageSet.of(sets[0], torch.arange(len(classes)).repeat(count))
    return TrainingData("digits", classes, (3, 32, 32), source, ImageSet.of(sets[1]), torch.empty(0))


class Wrapped(torch.nn.Module):
    def __init__(self, model, before=lambda images: images, after=lambda logits: logits):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images):
        return self.after(self.model(self.before(images)))
