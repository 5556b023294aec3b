"""Several sources as one."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError
from .domains import Decoded, Domain
from .splits import own_test
from .table import UNLABELLED, matched, some


def joint_classes(sources: Sequence[Domain]) -> list[str]:
    """Those of the largest, and then what the others add. Only the largest needs two."""
    classes = sources[0].classes()
    for source in sources[1:]:
        if not (names := source.classes() if source.named else source.table.named_classes):
            raise UserError(f"The source {source.name} has no labels. Put its images in class folders.")
        found = source.table.class_index(classes, sources[0].table.numbers) or matched(names, classes, source.name)
        if added := [name for name in names if name not in found]:
            source.progress.note(f"{source.name} adds the classes {some(added)}.")
        classes += added
    return classes


def joined(parts: Sequence[Decoded], file: Path) -> Decoded:
    """The first alone gives held-out images. The others train whole, but for test splits of their own."""
    first = parts[0]
    if len(parts) == 1:
        return first
    with file.open("wb") as spool:
        for part in parts:
            for chunk in part.chunks(np.arange(len(part.labels))):
                spool.write(chunk.numpy().tobytes())
    labels = np.concatenate(
        [
            first.labels,
            *(np.where(np.isin(part.splits, ("test", "val")), UNLABELLED, part.labels) for part in parts[1:]),
        ]
    )
    splits, test = np.full(len(labels), "", "U5"), own_test(first)
    splits[: len(first.labels)] = first.splits if test is None else np.where(test, "test", first.splits)
    origins = np.repeat(np.arange(len(parts)), [len(part.labels) for part in parts])
    pixels, paths = (
        np.memmap(file, np.uint8, "r", shape=(len(labels), *first.shape)),
        [path for part in parts for path in part.paths or ()],
    )
    return Decoded(pixels, first.shape, labels, splits, paths, True, first.own_side, origins)
