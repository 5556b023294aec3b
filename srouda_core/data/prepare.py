"""Turns a source and a target into the splits of one task."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.intake import Intake
from ..config.schema import KINDS, Data, Kind, Task
from ..errors import UserError
from ..files import replacing, spreadsheet
from ..progress import Progress
from .domains import Decoded, Domain, check_space, chunks_of
from .folders import ORIGINALS
from .images import Decoder
from .prepared import HashesRecord, TaskRecord
from .splits import Splits, split_task
from .table import UNLABELLED, as_text, some

TO_LABEL = 200
SMALLEST_SIZE, LARGEST_SMALL_SIZE = 32, 64


@dataclass
class Preparation:
    """The task's domains are listed, and their names checked, as soon as this is made."""

    task: Task
    data_settings: Callable[[Kind], Data]
    cache: Path  # where each domain is decoded to, once for all tasks
    progress: Progress

    def __post_init__(self) -> None:
        self.source = Domain(self.task.source, "source", self.progress)
        self.classes = self.source.classes()
        others = {"target": self.task.target, "target_test": self.task.target_test}
        self.targets = [
            Domain(name, key, self.progress, self.classes) for key, name in others.items() if name is not None
        ]
        self.target, self.domains = self.targets[0], [self.source, *self.targets]
        if self.source.named and self.target.named:
            self.classes = [name for name in self.classes if name in self.target.classes()]
            if not self.classes:
                raise UserError(f"{self.source.name} and {self.target.name} share no class. Choose domains that do.")

    def state(self) -> Any:
        return [domain.state() for domain in self.domains]

    @cached_property
    def kind(self) -> Kind:
        return self.data_settings("digits").kind or max(self.source.kind(), self.target.kind(), key=KINDS.index)

    def write(self, folder: Path) -> None:
        settings = self.data_settings(self.kind)
        own_size = min(LARGEST_SMALL_SIZE, max(SMALLEST_SIZE, 16 * round(self.target.side / 16)))
        with replacing(folder) as draft:
            draft.mkdir()
            source, target, *given = self._decode(settings.size or own_size, draft)
            tested = (given or [target])[0]
            splits = split_task(source, target, given[0] if given else None, settings.protocol == "transductive")
            labelled = bool((tested.labels[splits.target_test] != UNLABELLED).any())
            if given and not labelled:
                raise UserError(f"target_test: {self.task.target_test} has no labels. Put its images in class folders.")
            parts = {"source_train": source, "source_test": source, "target_train": target, "target_test": tested}
            for name, domain in parts.items():
                if not len(indices := getattr(splits, name)):
                    raise UserError(f"No image is left for {name} once the test images are set apart. Add images.")
                domain.write(draft / name, indices, name.startswith("source") or (labelled and name == "target_test"))
            self._remark(source, splits)
            self._write_records(draft, source, target, splits, settings)
            if not labelled and target.paths:
                self._write_sample(draft / "to-label", [target.paths[index] for index in splits.target_test[:TO_LABEL]])

    def _decode(self, size: int, folder: Path) -> list[Decoded]:
        check_space(folder, sum(len(domain.table.rows) for domain in self.domains) * 3 * size * size)
        decoded = []
        for index, domain in enumerate(self.domains):
            # Test images are read as `predict` will read them.
            decoder = Decoder((3, size, size), domain.ranges | (self.target.ranges if index else {}))
            numbers = self.source.table.numbers if index else {}
            decoded.append(domain.decode(self.classes, numbers, decoder, self.cache, self.domains[index + 1 :]))
        if self.kind == "digits" and all(_is_grey(domain.pixels) for domain in decoded[:2]):
            return [_in_grey(domain) for domain in decoded]
        return decoded

    def _remark(self, source: Decoded, splits: Splits) -> None:
        trained = set(source.labels[splits.source_train].tolist())
        if untrained := [name for index, name in enumerate(self.classes) if index not in trained]:
            self.progress.note(
                f"These classes have only test images, or copies of them, and cannot be learnt: {some(untrained)}."
            )
        if splits.duplicates.across:
            self.progress.note(splits.duplicates.sentence)

    def _write_records(self, folder: Path, source: Decoded, target: Decoded, splits: Splits, settings: Data) -> None:
        transductive = settings.protocol == "transductive"
        intake = Intake(
            ranges=self.source.ranges | self.target.ranges, numbers=self.source.table.numbers, transductive=transductive
        )
        TaskRecord(
            source=as_text(self.source.name),
            target=as_text(self.target.name),
            kind=self.kind,
            protocol=settings.protocol,
            classes=self.classes,
            input_shape=source.shape,
            intake=intake,
            duplicates=splits.duplicates,
        ).write_json(folder / "task.json")
        # The transductive protocol tests on the target images that it trains on.
        trained = [(source, splits.source_train), *[(target, splits.target_train)] * (not transductive)]
        seen = [np.empty(0, np.int64), *(domain.hashes[indices] for domain, indices in trained if domain.paths)]
        HashesRecord().write(folder / "seen.safetensors", {"seen": torch.from_numpy(np.unique(np.concatenate(seen)))})

    @staticmethod
    def _write_sample(folder: Path, paths: list[Path]) -> None:
        folder.mkdir()
        with spreadsheet(folder / ORIGINALS, ["file", "original"]) as write_row:
            for number, path in enumerate(paths):
                copy = shutil.copyfile(path, folder / f"{number:03d}{path.suffix.lower()}")
                write_row([copy.name, str(path)])


def _is_grey(pixels: Any) -> bool:
    return pixels.shape[1] == 1 or all((chunk == chunk[:, :1]).all() for chunk in chunks_of(pixels))


def _in_grey(domain: Decoded) -> Decoded:
    pixels = domain.pixels[:, :1] if _is_grey(domain.pixels) else domain.pixels
    return replace(domain, pixels=pixels, shape=(1, *domain.shape[1:]))
