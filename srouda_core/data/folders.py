"""From a folder to the table of its images."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from ..files import visible_files
from ..progress import Progress
from .images import SUFFIXES
from .table import Row, Split, Table, as_text, check_count, class_key, some, split_of

type Parts = tuple[str, ...]  # the folders between the root and an image

PART = re.compile(r"(fold|part|batch|split|set|shard|chunk)[\W_]*\d+", re.IGNORECASE)
ORIGINALS = "originals.csv"  # in to-label/


def find_images(folder: Path, progress: Progress) -> list[Path]:
    images, passed_over = [], defaultdict(list)
    for path in visible_files(folder):
        if path.suffix.lower() in SUFFIXES:
            images.append(path)
            check_count(len(images), folder)
        elif path.name != ORIGINALS:
            passed_over[path.suffix.lower() or "nameless"].append(path.name)
    for suffix, names in sorted(passed_over.items()):
        progress.note(f"{folder}: passed over {len(names):,} {suffix} file(s), which are not read: {some(names, 3)}")
    if not images:
        raise UserError(f"{folder} holds no JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF or PPM images. Name another.")
    return images


def _is_split_level(names: set[str], has_subfolders: bool) -> bool:
    """`train` beside `bus` and `car` is a class. Beside `test`, or alone above other folders, it is a split."""
    splits = set(map(split_of, names))
    return None not in splits and "train" in splits and (len(splits) > 1 or has_subfolders)


def _without_splits(folder: Path, trails: set[Parts]) -> dict[Parts, tuple[Parts, Split | None]]:
    """Takes out the first level that holds splits, above the classes or below them."""
    for depth in range(max(map(len, trails))):
        names = {parts[depth] for parts in trails if len(parts) > depth}
        deeper = any(len(parts) > depth + 1 for parts in trails)
        if _is_split_level(names, deeper):
            return {
                parts: (parts[:depth] + parts[depth + 1 :], split_of(parts[depth]) if len(parts) > depth else None)
                for parts in trails
            }
        bare = {split_of(name) for name in names if name.isalpha()}
        if {"train", "test"} <= bare or ({"train", "val"} <= bare and deeper):
            others = sorted(name for name in names if not split_of(name))
            train = next(
                parts[: depth + 1] for parts in sorted(trails) if parts[depth:] and split_of(parts[depth]) == "train"
            )
            raise UserError(
                f"{folder} holds splits beside other folders ({some(others)}), which could be classes or splits. "
                f"Name one split, such as {folder.joinpath(*train)}, or move the others out."
            )
    return {parts: (parts, None) for parts in trails}


def _class_depth(folder: Path, trails: set[Parts], classes: Sequence[str], progress: Progress) -> int:
    """The first level that names one of the classes, or else the first that is no wrapper, such as amazon/images/."""
    levels = [{parts[depth] for parts in trails if len(parts) > depth} for depth in range(max(map(len, trails)) + 1)]
    known = set(map(class_key, classes))
    first = next(
        depth for depth, names in enumerate(levels) if len(names) != 1 and not _are_parts(names, levels[depth + 1 :])
    )
    # Below the first such level, numbers are as likely days or cameras as classes, unless nearly all are classes.
    for depth, names in enumerate(levels):
        hits = {class_key(as_text(name)) for name in names} & known
        if hits and (depth <= first or not all(map(str.isdecimal, hits)) or len(hits) == len(known) == len(names)):
            return depth
    below = defaultdict(set)
    for parts in trails:
        below[parts[first : first + 1]].add(parts[first + 1 : first + 2])
    shared = set.intersection(*below.values()) - {()}
    if not classes and len(shared) > 1:
        progress.note(
            f"{folder}: the classes are taken to be {some(sorted(levels[first]), 4)}, though each holds the folders "
            f"{some(sorted(name for (name,) in shared), 4)}. If those are the classes, name one folder above them."
        )
    return first


def _are_parts(names: set[str], below: list[set[str]]) -> bool:
    return bool(names and below and below[0]) and all(PART.fullmatch(name) or split_of(name) for name in names)


def folder_table(folder: Path, classes: Sequence[str], progress: Progress) -> Table:
    """`classes` are the source's, where this is not the source."""
    paths = find_images(folder, progress)
    trails = [path.parts[len(folder.parts) : -1] for path in paths]
    read = _without_splits(folder, set(trails))
    depth = _class_depth(folder, {parts for parts, _ in read.values()}, classes, progress)
    cells = {
        trail: (as_text(parts[depth]) if len(parts) > depth else None, split) for trail, (parts, split) in read.items()
    }
    return Table(str(folder), [Row(path, *cells[trail]) for path, trail in zip(paths, trails, strict=True)])
