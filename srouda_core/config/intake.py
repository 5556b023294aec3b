"""How a task's files were read. It travels with the model, so that later files are read alike."""

from pydantic import BaseModel

from .schema import Ranges


class Intake(BaseModel):
    ranges: Ranges = {}
    numbers: dict[str, int] = {}  # of the classes, where the source's label file numbers them
    transductive: bool = False
    literal: bool = False  # some hashes of training images are of files as format 1 read them


# What files of format 1 did not say.
FORMAT_1 = Intake(
    ranges={"uint16": (0, 65535), "uint12": (0, 65535), "int16": (0, 65535), "int32": (0, 65535), "float32": (0, 1)},
    literal=True,
)
