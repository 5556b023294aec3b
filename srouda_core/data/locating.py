"""Finds the image files that the cells of a label file name."""

import os
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path, PurePosixPath

from .images import SUFFIXES
from .table import as_text

MOST_FOLDERS = 200


def is_image_name(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in SUFFIXES  # noqa: PTH122 (any text, and millions of it)


class Locator:
    """A cell may differ from its file as it could on Windows or a Mac, and may leave the ending out, as Kaggle does."""

    def __init__(self) -> None:
        self._entries = cache(self._list)

    @staticmethod
    def _list(folder: Path) -> dict[str, list[str]]:
        entries = defaultdict(list)
        for name in os.listdir(folder) if os.path.isdir(folder) else ():  # noqa: PTH112, PTH208 (never raises)
            key = as_text(name).casefold()
            for spelling in (key, key.rpartition(".")[0]) if is_image_name(name) else (key,):
                entries[spelling].append(name)
        return entries

    def find(self, root: Path, cell: str) -> Path | None:
        path = PurePosixPath(cell.replace("\\", "/"))
        if is_image_name(cell) and os.path.isfile(root / path):  # noqa: PTH113 (never raises)
            return root / path
        found = Path(path.anchor) if path.anchor else root
        for part in path.parts[bool(path.anchor) :]:
            names = (
                [part] if part == ".." else self._entries(found).get(unicodedata.normalize("NFC", part).casefold(), [])
            )
            names = [name for name in names if as_text(name) == part] or names
            if len(names) != 1:
                return None
            found /= names[0]
        return found if is_image_name(found.name) else None


def roots_of(file: Path) -> list[list[Path]]:
    """Where paths may start, the likelier first: the file's folder, the one above it, and those beside the file."""
    beside = [entry for entry in sorted(file.parent.iterdir()) if entry.is_dir() and not entry.name.startswith(".")]
    return [[file.parent], [file.absolute().parent.parent], beside[:MOST_FOLDERS]]
