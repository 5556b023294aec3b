"""Turns a source and a target into the splits of one task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.schema import KINDS, Data, Kind, Task
from ..errors import UserError
from ..files import replacing
from ..progress import Progress
from . import splits
from .domains import UNLABELLED, Decoded, Domain, Indices, check_space
from .prepared import HashesRecord, TaskRecord

TO_LABEL = 200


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
        target = self.targets[0]
        if self.source.named and target.named:
            self.classes = [name for name in self.classes if name in target.classes()]
            if not self.classes:
                raise UserError(f"{self.source.name} and {target.name} share no class. Choose domains that do.")

    def state(self) -> Any:
        """Changes whenever an image or a label does."""
        return [[domain.name, domain.listing.names, domain.state()] for domain in (self.source, *self.targets)]

    @cached_property
    def kind(self) -> Kind:
        return self.data_settings("digits").kind or max(self.source.kind(), self.targets[0].kind(), key=KINDS.index)

    def write(self, folder: Path) -> None:
        settings = self.data_settings(self.kind)
        with replacing(folder) as draft:
            draft.mkdir()
            source, target, *given_test = self._decode(settings.size, draft)
            tested = given_test[0] if given_test else target
            whole = settings.protocol == "transductive"
            test = splits.everything(tested) if given_test or whole else splits.held_out(tested)
            source_test = splits.held_out(source)
            # No copy of a test image may train, from either domain.
            tested_hashes = tested.hashes[test]
            source_train = splits.without(source, np.concatenate([source.hashes[source_test], tested_hashes]))
            target_train = splits.everything(target) if whole else splits.without(target, tested_hashes)
            labelled = bool((tested.labels[test] != UNLABELLED).any())
            if given_test and not labelled:
                raise UserError(f"target_test: {self.task.target_test} has no labels. Put its images in class folders.")
            chosen = {
                "source_train": (source, _with_labels(source, source_train), True),
                "source_test": (source, _with_labels(source, source_test), True),
                "target_train": (target, target_train, False),
                "target_test": (tested, _with_labels(tested, test) if labelled else test, labelled),
            }
            for name, (domain, indices, with_labels) in chosen.items():
                if not len(indices):
                    raise UserError(f"No image is left for {name} once the test images are set apart. Add images.")
                domain.write(draft / name, indices, with_labels)
            self._write_record(draft, source, settings, chosen)
            if not labelled and target.paths:
                self._write_sample(draft / "to-label", [target.paths[index] for index in test[:TO_LABEL]])

    def _decode(self, size: int, folder: Path) -> list[Decoded]:
        domains = [self.source, *self.targets]
        check_space(folder, sum(len(domain.listing.paths) for domain in domains) * 3 * size * size)
        decoded = [
            domain.decode(self.classes, (3, size, size), self.cache, domains[index + 1 :])
            for index, domain in enumerate(domains)
        ]
        if self.kind == "digits" and all(_is_grey(domain.pixels) for domain in decoded[:2]):
            return [_in_grey(domain) for domain in decoded]
        return decoded

    def _write_record(self, folder: Path, source: Decoded, settings: Data, chosen: dict[str, Any]) -> None:
        task = TaskRecord(
            source=self.task.source,
            target=self.task.target,
            kind=self.kind,
            protocol=settings.protocol,
            classes=self.classes,
            input_shape=source.shape,
        )
        task.write_json(folder / "task.json")
        roles = zip((self.source, self.targets[0]), (chosen["source_train"], chosen["target_train"]), strict=True)
        seen = [decoded.hashes[indices] for domain, (decoded, indices, _) in roles if domain.named is None]
        hashes = np.unique(np.concatenate([np.empty(0, np.int64), *seen]))
        HashesRecord().write(folder / "seen.safetensors", {"seen": torch.from_numpy(hashes)})

    @staticmethod
    def _write_sample(folder: Path, paths: list[Path]) -> None:
        folder.mkdir()
        for number, path in enumerate(paths):
            (folder / f"{number:03d}{path.suffix.lower()}").write_bytes(path.read_bytes())


def _with_labels(domain: Decoded, indices: Indices) -> Indices:
    return np.extract(domain.labels[indices] != UNLABELLED, indices)


def _is_grey(pixels: Any) -> bool:
    chunks = (pixels[start : start + 1024] for start in range(0, len(pixels), 1024))
    return pixels.shape[1] == 1 or all((chunk == chunk[:, :1]).all() for chunk in chunks)


def _in_grey(domain: Decoded) -> Decoded:
    pixels = domain.pixels[:, :1] if _is_grey(domain.pixels) else domain.pixels
    return replace(domain, pixels=pixels, shape=(1, *domain.shape[1:]))
