"""Finds the images, and their class names, in a folder or a list file."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..progress import Progress
from .images import SUFFIXES

MAX_IMAGES = 5_000_000
MAX_CLASSES = 25_000
CLUTTER = frozenset(("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"))
SPLIT_NAMES = frozenset(("train", "training", "val", "valid", "validation", "test", "testing"))
RUN_MARKER = ".srouda"


@dataclass(frozen=True)
class Listing:
    paths: list[Path]
    names: list[str | None]  # of each image's class, as the folder or list spells it


def class_key(name: str) -> str:
    """Equal for names that differ only in case or Unicode form."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold()).strip()


def some(names: Iterable[object], most: int = 8) -> str:
    shown = [str(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def _files(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    # A link back up would never end, and a run's own output holds copies of its held-out images.
    if real in ancestors or (ancestors and (folder / RUN_MARKER).is_dir()):
        return
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER]
    for entry in sorted(visible, key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _files(Path(entry.path), ancestors | {real})
        else:
            yield Path(entry.path)


def _check_count(count: int, origin: Path) -> None:
    if count > MAX_IMAGES:
        raise UserError(f"{origin} holds more than the limit of {MAX_IMAGES:,} images. Use a part of it.")


def find_images(folder: Path, progress: Progress) -> list[Path]:
    images, passed_over = [], defaultdict(list)
    for path in _files(folder, frozenset()):
        if path.suffix.lower() in SUFFIXES:
            images.append(path)
            _check_count(len(images), folder)
        else:
            passed_over[path.suffix.lower() or "nameless"].append(path.name)
    for suffix, names in sorted(passed_over.items()):
        progress.note(f"{folder}: passed over {len(names):,} {suffix} file(s), which are not read: {some(names, 3)}")
    if not images:
        raise UserError(
            f"{folder} holds no JPEG, PNG, WebP, TIFF, BMP, GIF or PPM images. Convert them, or name another."
        )
    return images


def _list_folder(folder: Path, classes: Sequence[str], progress: Progress) -> Listing:
    paths = find_images(folder, progress)
    parents = [path.parts[len(folder.parts) : -1] for path in paths]
    known = {class_key(name) for name in classes}
    depth = 0
    while True:  # look through wrappers such as amazon/images/
        level = {parts[depth] for parts in parents if len(parts) > depth}
        if len(level) != 1 or class_key(level.pop()) in known:
            break
        depth += 1
    return Listing(paths, [parts[depth] if len(parts) > depth else None for parts in parents])


def _list_file(file: Path) -> Listing:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(
            f"{file} is not a folder or UTF-8 text. Name a folder, or a list of `path label` lines."
        ) from None
    _check_count(len(lines), file)
    relative: list[Path] = []
    labels: list[str | None] = []
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith("#"):
            continue
        name, *label = [line] if Path(line).suffix.lower() in SUFFIXES else line.rsplit(maxsplit=1)
        relative.append(Path(name.strip('"').replace("\\", "/")))
        labels.append(label[0] if label else None)
        if relative[-1].suffix.lower() not in SUFFIXES:
            raise UserError(f"{file}, line {number}: expected an image's path, a space and a label, not '{line[:80]}'.")
    if not relative:
        raise UserError(f"{file} lists no images. Write one `path label` line for each.")
    # The field's lists lie beside the images, or in an image_list/ folder beside them.
    above = file.absolute().parent.parent
    root = above if not (file.parent / relative[0]).exists() and (above / relative[0]).exists() else file.parent
    # Numbers differ between lists; folder names, where they say the same, do not.
    pairs = {(label, path.parent.name) for label, path in zip(labels, relative, strict=True)}
    numbered = all(label is not None and label.isdecimal() for label in labels)
    if numbered and 1 < len(pairs) == len(set(labels)) == len({folder for _, folder in pairs}):
        labels = [path.parent.name for path in relative]
    return Listing([root / path for path in relative], labels)


def list_images(path: Path, classes: Sequence[str], progress: Progress) -> Listing:
    return _list_folder(path, classes, progress) if path.is_dir() else _list_file(path)


def classes_of(listing: Listing, origin: str) -> list[str]:
    spellings = {class_key(name): name for name in sorted(set(filter(None, listing.names)), reverse=True)}
    if len(spellings) < 2:
        raise UserError(f"The source {origin} needs two classes or more: a folder for each, or `path label` lines.")
    if spellings.keys() <= SPLIT_NAMES and any(
        path.parent.name != name for path, name in zip(listing.paths, listing.names, strict=True)
    ):
        raise UserError(f"The source {origin} holds splits ({some(spellings)}), not classes. Name the one to train on.")
    if len(spellings) > MAX_CLASSES:
        raise UserError(f"{origin} has {len(spellings):,} classes, over the limit of {MAX_CLASSES:,}. Use fewer.")
    order = sorted(spellings, key=lambda key: (int(key) if key.isdecimal() else float("inf"), key))
    return [unicodedata.normalize("NFC", spellings[key]) for key in order]
