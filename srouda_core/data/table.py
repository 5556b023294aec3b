"""The one table of images. Folders and label files all become these rows, and classes are matched here, once."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import UserError
from ..progress import LOGGED, Progress

type Split = Literal["train", "val", "test"]

MAX_IMAGES = 5_000_000
MAX_CLASSES = 25_000
UNLABELLED, STRANGER = -1, -2  # the second is labelled, with a class that the model lacks
NONE_OF_THESE = "none-of-these"  # a folder for strangers
NO_CLASS = re.compile(r"[\W_]*un(label+ed|sorted|classified|annotated|checked)[\W_]*", re.IGNORECASE)
SPLIT_WORDS: dict[str, Split] = dict.fromkeys(("train", "training", "trainval", "trainset"), "train")
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "valset", "dev"), "val")
SPLIT_WORDS |= dict.fromkeys(("test", "testing", "testset", "eval", "holdout"), "test")


class Row(NamedTuple):
    path: Path
    name: str | None  # of the class, as the folder or file spells it
    split: Split | None = None


def class_key(name: str) -> str:
    """Equal for names that differ only in case, Unicode form or leading zeros."""
    key = unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold()).strip()
    return key.lstrip("0") or "0" if key.isdecimal() else key


def as_text(name: str) -> str:
    """A name from the file system, whatever its bytes and the locale, in one Unicode form."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def split_of(name: str) -> Split | None:
    """Of names such as `train`, `seg_test` and `val2017`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def some(names: Iterable[object], most: int = 8) -> str:
    shown = [str(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def check_count(count: int, origin: Path) -> None:
    if count > MAX_IMAGES:
        raise UserError(f"{origin} holds more than the limit of {MAX_IMAGES:,} images. Use a part of it.")


@dataclass(frozen=True)
class Table:
    origin: str
    rows: list[Row]
    numbers: dict[str, int] = field(default_factory=dict)  # of each name, where a file labels by number

    @property
    def paths(self) -> list[Path]:
        return [row.path for row in self.rows]

    @property
    def names(self) -> list[str]:
        names = {row.name for row in self.rows if row.name is not None}
        return sorted(names, key=lambda name: (len(key) if (key := class_key(name)).isdecimal() else 1e9, key, name))

    @property
    def named_classes(self) -> list[str]:
        return [name for name in self.names if name != NONE_OF_THESE]

    def classes(self) -> list[str]:
        """Of a source. Names that differ in any way are different classes."""
        if len(names := self.named_classes) < 2:
            raise UserError(f"The source {self.origin} needs two classes or more: a folder for each, or a label file.")
        if len(names) > MAX_CLASSES:
            raise UserError(f"{self.origin} has {len(names):,} classes, over the limit of {MAX_CLASSES:,}. Use fewer.")
        return names

    def class_index(
        self, classes: Sequence[str], numbers: Mapping[str, int], progress: Progress = LOGGED
    ) -> dict[str, int]:
        return self._by_number(classes, numbers, progress) or matched(self.names, classes, self.origin)

    def labels(self, classes: Sequence[str], numbers: Mapping[str, int], progress: Progress) -> list[int]:
        """Each row's index in `classes`, which the source's label file gave these `numbers`."""
        index = self.class_index(classes, numbers, progress)
        strangers = [name for name in self.names if name not in index and not NO_CLASS.fullmatch(name)]
        found = dict.fromkeys(strangers if index else (), STRANGER) | index
        labels = [UNLABELLED if row.name is None else found.get(row.name, UNLABELLED) for row in self.rows]
        if strangers and not index:
            progress.note(
                f"{self.origin} counts as unlabelled: none of {some(strangers, 4)} is among the classes "
                f"({some(classes, 4)}), which are matched by name."
            )
        if count := labels.count(STRANGER):
            progress.note(
                f"{self.origin}: {count:,} image(s) are in classes that the source lacks ({some(strangers)}). "
                "In a test, they count as strangers."
            )
        if index and (count := labels.count(UNLABELLED)):
            progress.note(f"{self.origin}: {count:,} image(s) have no class, and count towards no accuracy.")
        return labels

    def _by_number(self, classes: Sequence[str], numbers: Mapping[str, int], progress: Progress) -> dict[str, int]:
        """Between two numbered files: numbers differ from file to file, so folder names win where they match."""
        if not numbers or not self.numbers:
            return {}
        theirs = {numbers[name]: index for index, name in enumerate(classes) if name in numbers}
        by_number = {name: theirs[number] for name, number in self.numbers.items() if number in theirs}
        folders = [name for name, number in self.numbers.items() if class_key(name) != str(number)]
        has_names = any(class_key(name) != str(number) for name, number in numbers.items())
        if by_name := matched(self.names, classes, self.origin) if folders and has_names else {}:
            if odd := [name for name in by_name if by_name[name] != by_number.get(name)]:
                progress.note(f"{self.origin} numbers {some(odd, 4)} differently from the source. The names count.")
            return by_name
        if (
            folders
            and len(self.numbers) < len(numbers)
            and max(self.numbers.values()) - min(theirs) < len(self.numbers)
        ):
            raise UserError(
                f"{self.origin} numbers {len(self.numbers)} classes and the source {len(numbers)}, and their folders "
                "are named differently, so the numbers may have shifted. Write the source's class names as its labels."
            )
        return by_number


def matched(names: Sequence[str], classes: Sequence[str], origin: str) -> dict[str, int]:
    """The index of each name that is a class. Case counts only where either side tells names apart by it."""
    exact, alike, own = (
        {name: index for index, name in enumerate(classes)},
        defaultdict(list),
        Counter(map(class_key, names)),
    )
    for name in classes:
        alike[class_key(name)].append(name)
    found = {}
    for name in names:
        candidates = [name] if name in exact else alike[class_key(name)] if own[class_key(name)] == 1 else []
        if len(candidates) > 1:
            raise UserError(
                f"{origin}: '{name}' could be the class {' or '.join(candidates)}. Spell it as the source does."
            )
        if candidates:
            found[name] = exact[candidates[0]]
    return found
