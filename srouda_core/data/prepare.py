"""Turns a source and a target into the splits of one task."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from ..config.intake import Intake
from ..config.schema import KINDS, Data, Kind, Ranges, Shape, Task
from ..errors import UserError
from ..files import file_fingerprint, replacing, spreadsheet
from ..progress import Progress
from .domains import Decoded, Domain, Indices, check_space, chunks_of
from .folders import ORIGINALS
from .images import Decoder
from .prepared import START, HashesRecord, TaskRecord
from .sources import joined, joint_classes
from .splits import Splits, split_task
from .table import NONE_OF_THESE, UNLABELLED, as_text, some

TO_LABEL = 200
PLAIN_NAME = re.compile(r"\w[\w &+,.()'-]*")  # of a class that can be given a folder
UNKNOWN_SHARE = 0.2  # of new images in a named data set, of which a model keeps no record
SMALLEST_SIZE, LARGEST_SMALL_SIZE = 32, 64


class Earlier(NamedTuple):
    """A model to start from. It fixes how images are read."""

    file: Path
    input_shape: Shape
    intake: Intake
    seen: Indices


@dataclass
class Preparation:
    """The task's domains are listed, and their names checked, as soon as this is made."""

    task: Task
    data_settings: Callable[[Kind], Data]
    cache: Path  # where each domain is decoded to, once for all tasks
    progress: Progress
    earlier: Earlier | None = None

    def __post_init__(self) -> None:
        listed = (Domain(name, "source", self.progress) for name in dict.fromkeys(self.task.sources))
        self.sources = sorted(listed, key=lambda source: (not source.named, -len(source.table.rows)))
        self.source, self.classes = self.sources[0], joint_classes(self.sources)
        self.targets = [
            Domain(name, key, self.progress, self.classes) for key, name in self.task.inputs if key != "source"
        ]
        self.target, self.domains = self.targets[0], [*self.sources, *self.targets]
        if self.source.named and self.target.named and len(self.sources) == 1:
            self.classes = [name for name in self.classes if name in self.target.classes()]
            if not self.classes:
                raise UserError(f"{self.source.name} and {self.target.name} share no class. Choose domains that do.")

    def state(self) -> Any:
        return [domain.state() for domain in self.domains], self.earlier and file_fingerprint(self.earlier.file)

    @cached_property
    def kind(self) -> Kind:
        return self.data_settings("digits").kind or max(self.source.kind(), self.target.kind(), key=KINDS.index)

    @property
    def _ranges(self) -> Ranges:
        of_sources = {name: ends for source in reversed(self.sources) for name, ends in source.ranges.items()}
        return of_sources | self.target.ranges

    def write(self, folder: Path) -> None:
        settings = self.data_settings(self.kind)
        size = settings.size or min(LARGEST_SMALL_SIZE, max(SMALLEST_SIZE, 16 * round(self.target.side / 16)))
        with (
            replacing(folder) as draft,
            TemporaryDirectory(dir=folder.parent, prefix=".", ignore_cleanup_errors=True) as aside,
        ):
            draft.mkdir()
            decoded, before = self._decode(self.earlier.input_shape if self.earlier else (3, size, size), draft)
            source, (target, *given) = (
                joined(decoded[: len(self.sources)], Path(aside, "sources")),
                decoded[len(self.sources) :],
            )
            tested = (given or [target])[0]
            splits = split_task(
                source, target, given[0] if given else None, settings.protocol == "transductive", before
            )
            labelled = bool((tested.labels[splits.target_test] != UNLABELLED).any())
            if given and len(splits.target_test) and not labelled:
                raise UserError(f"target_test: {self.task.target_test} has no labels. Put its images in class folders.")
            parts = {"source_train": source, "source_test": source, "target_train": target, "target_test": tested}
            for name, domain in parts.items():
                if not len(indices := getattr(splits, name)):
                    raise UserError(f"No image is left for {name} once the test images are set apart. Add images.")
                domain.write(draft / name, indices, name.startswith("source") or (labelled and name == "target_test"))
            self._remark(source, splits)
            self._write_records(draft, source, target, splits, settings, before)
            if not labelled and target.paths:
                self._write_sample(draft / "to-label", [target.paths[index] for index in splits.target_test[:TO_LABEL]])

    def _decode(self, shape: Shape, folder: Path) -> tuple[list[Decoded], Indices]:
        """Also the hashes of those images that an earlier model trained on."""
        check_space(folder, sum(len(domain.table.rows) for domain in self.domains) * int(np.prod(shape)))
        decoded, before = [], [np.empty(0, np.int64)]
        for index, domain in enumerate(self.domains):
            # Test images are read as `predict` will read them.
            decoder = Decoder(shape, domain.ranges | (self.target.ranges if domain in self.targets else {}))
            numbers = self.source.table.numbers if index else {}
            decoded.append(domain.decode(self.classes, numbers, decoder, self.cache, self.domains[index + 1 :]))
            if self.earlier:
                then = Decoder(shape, domain.ranges | self.earlier.intake.ranges, self.earlier.intake.literal)
                before.append(decoded[-1].hashes[domain.among(self.earlier.seen, decoded[-1], then, self.cache)])
        trained = decoded[: len(self.sources) + 1]
        if self.kind == "digits" and not self.earlier and all(_is_grey(domain.pixels) for domain in trained):
            decoded = [_in_grey(domain) for domain in decoded]
        return decoded, np.concatenate(before)

    def _remark(self, source: Decoded, splits: Splits) -> None:
        trained = set(source.labels[splits.source_train].tolist())
        if untrained := [name for index, name in enumerate(self.classes) if index not in trained]:
            self.progress.note(
                f"These classes have only test images, or copies of them, and cannot be learnt: {some(untrained)}."
            )
        if splits.duplicates.across:
            self.progress.note(splits.duplicates.sentence)

    def _write_records(
        self, folder: Path, source: Decoded, target: Decoded, splits: Splits, settings: Data, before: Indices
    ) -> None:
        transductive, earlier = settings.protocol == "transductive", self.earlier
        trained = [(source, splits.source_train), (target, splits.target_train)]
        new_shares = [
            1 - np.isin(each.hashes[rows], before).mean() if each.paths else UNKNOWN_SHARE for each, rows in trained
        ]
        TaskRecord(
            source=" + ".join(as_text(each.name) for each in self.sources),
            target=as_text(self.target.name),
            kind=self.kind,
            protocol=settings.protocol,
            classes=self.classes,
            input_shape=source.shape,
            intake=Intake(
                ranges=self._ranges,
                numbers=self.source.table.numbers,
                transductive=transductive or bool(earlier and earlier.intake.transductive),
                literal=bool(earlier and earlier.intake.literal),
            ),
            duplicates=splits.duplicates,
            start=earlier and file_fingerprint(earlier.file),
            new_share=max(new_shares) if earlier else 1,
        ).write_json(folder / "task.json")
        # The transductive protocol tests on the target images that it trains on.
        seen = [domain.hashes[indices] for domain, indices in trained[: 2 - transductive] if domain.paths]
        remembered = np.unique(np.concatenate([earlier.seen if earlier else before, before, *seen]))
        HashesRecord().write(folder / "seen.safetensors", {"seen": torch.from_numpy(remembered)})
        if earlier:
            shutil.copyfile(earlier.file, folder / START)

    def _write_sample(self, folder: Path, paths: list[Path]) -> None:
        """In random order, so that the first few are a fair sample too."""
        folder.mkdir()
        with spreadsheet(folder / ORIGINALS, ["file", "original"]) as write_row:
            for number, path in enumerate(paths):
                copy = shutil.copyfile(path, folder / f"{number:03d}{path.suffix.lower()}")
                write_row([copy.name, str(path)])
        for name in [*filter(PLAIN_NAME.fullmatch, self.classes * (len(self.classes) <= TO_LABEL)), NONE_OF_THESE]:
            with suppress(OSError, UnicodeError):  # not every name suits every file system
                (folder / name).mkdir()
                (folder / name / ".keep").touch()


def _is_grey(pixels: Any) -> bool:
    return pixels.shape[1] == 1 or all((chunk == chunk[:, :1]).all() for chunk in chunks_of(pixels))


def _in_grey(domain: Decoded) -> Decoded:
    pixels = domain.pixels[:, :1] if _is_grey(domain.pixels) else domain.pixels
    return replace(domain, pixels=pixels, shape=(1, *domain.shape[1:]))
