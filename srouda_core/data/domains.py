"""One view of a named data set, a folder or a list file: its pixels, labels and official split."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from ..config.names import check_domain
from ..config.schema import Kind, Shape
from ..errors import UserError
from ..files import code_fingerprint, file_fingerprint, fingerprint, remove, replacing
from ..progress import Progress
from .folders import Listing, class_key, classes_of, list_images, some
from .images import Pixels, decode, describe_failures, longer_side, read_each
from .named import NAMED, OFFICE_SIZES, office_folder
from .shards import write_shard

Indices = NDArray[np.int64]

UNLABELLED = -1
SMALL_SIDE = 64
SHARD_BYTES = 1 << 26


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels  # in memory or mapped from the cache, and for a named set at its own size
    shape: Shape
    labels: Indices  # UNLABELLED where an image has no class of the source's
    official_test: NDArray[np.bool_] | None
    paths: list[Path] | None = None

    @cached_property
    def hashes(self) -> Indices:
        return content_hashes(self.pixels)

    def images(self, indices: Indices) -> torch.Tensor:
        images = torch.from_numpy(np.ascontiguousarray(self.pixels[indices]))
        return images if images.shape[1:] == self.shape else fitted(images.float(), self.shape).round().byte()

    def write(self, folder: Path, indices: Indices, labelled: bool) -> None:
        per_shard = max(1, SHARD_BYTES // int(np.prod(self.shape)))
        for number, start in enumerate(range(0, len(indices), per_shard)):
            chosen = indices[start : start + per_shard]
            images = torch.cat([self.images(chosen[part : part + 2048]) for part in range(0, len(chosen), 2048)])
            labels = torch.from_numpy(self.labels[chosen]) if labelled else None
            write_shard(folder / f"{number:06d}.safetensors", images, labels)


def fitted(images: torch.Tensor, shape: Shape) -> torch.Tensor:
    if images.shape[2:] != shape[1:]:
        images = F.interpolate(images, shape[1:], mode="bilinear", antialias=True)
    if images.shape[1] > shape[0]:  # Pillow's weights, as for files
        images = (images * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    return images.expand(-1, *shape)


def content_hashes(pixels: Pixels) -> Indices:
    digests = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in pixels)
    return np.frombuffer(digests, "<i8").astype(np.int64)


def _all_read(failures: list[tuple[Path, Exception]]) -> None:
    if failures:
        raise UserError(f"{len(failures):,} image(s) cannot be read. Mend or remove:\n{describe_failures(failures)}")


def check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"Preparing needs {needed / 1e9:.2f} GB of disk space in {folder}, which has {free / 1e9:.2f} GB. "
            "Free some, choose another folder, or lower data.size."
        )


class Domain:
    """A domain that has been found and listed, and not yet decoded."""

    def __init__(self, name: str, key: str, progress: Progress, source_classes: Sequence[str] = ()) -> None:
        check_domain(name, key)
        self.name, self.progress, self.named = name, progress, NAMED.get(name)
        self.listing = Listing([], [])
        if self.named is None:
            path = office_folder(name) if name in OFFICE_SIZES else Path(name).expanduser()
            self.listing = list_images(path, source_classes, progress)

    @property
    def is_users(self) -> bool:
        return self.named is None and self.name not in OFFICE_SIZES

    def classes(self) -> list[str]:
        return list(self.named.classes) if self.named else classes_of(self.listing, self.name)

    def state(self) -> Any:
        """Changes whenever a file does, without reading any."""
        stats = [path.stat() if path.exists() else None for path in self.listing.paths]
        stamps = [stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        return [[path.absolute() for path in self.listing.paths], stamps]

    def kind(self) -> Kind:
        if self.named:
            return self.named.kind
        sides = [side for _, side in read_each(longer_side, self.listing.paths) if isinstance(side, int)]
        return "digits" if sides and median(sides) <= SMALL_SIDE else "photos"

    def failures(self, shape: Shape) -> list[tuple[Path, Exception]]:
        results = read_each(lambda path: decode(path, shape), self.listing.paths)
        return [(path, result) for path, result in results if isinstance(result, Exception)]

    def decode(self, classes: Sequence[str], shape: Shape, cache: Path, later: Sequence[Domain] = ()) -> Decoded:
        """The broken files of the `later` domains are named along with this one's, so that one round mends all."""
        if self.named:
            return self._decode_named(classes, shape)
        paths, failures = self.listing.paths, []
        folder = cache / "domains" / fingerprint(Path(self.name).absolute(), shape)
        file = folder / f"{fingerprint(self.state(), code_fingerprint('data.images'))}.pixels"
        if not file.exists():
            remove(folder)  # of the domain's earlier files
            with replacing(file) as draft, draft.open("wb") as spool:
                check_space(folder, len(paths) * int(np.prod(shape)))
                results = read_each(lambda path: decode(path, shape), paths)
                for path, result in self.progress.each(f"read {self.name}", results, len(paths)):
                    if isinstance(result, Exception):
                        failures.append((path, result))
                    else:
                        spool.write(result.tobytes())
                _all_read(failures and failures + [failure for domain in later for failure in domain.failures(shape)])
        pixels = np.memmap(file, np.uint8, "r", shape=(len(paths), *shape))
        labels = self._labels(self.listing.names, classes)
        return Decoded(pixels, shape, labels, None if self.is_users else self._office_test(), paths)

    def _decode_named(self, classes: Sequence[str], shape: Shape) -> Decoded:
        assert self.named is not None
        splits = self.named.read()
        pixels, own = (np.concatenate(parts) for parts in zip(*splits, strict=True))
        labels = self._labels(self.named.classes, classes)[own]
        official = np.arange(len(labels)) >= len(splits[0][1]) if len(splits) == 2 else None
        decoded = Decoded(pixels, shape, labels, official)
        shared = labels != UNLABELLED
        if shared.all() or not shared.any() or official is None:
            return decoded
        # The CIFAR-10 and STL-10 benchmark is defined on the nine classes that they share.
        return replace(decoded, pixels=pixels[shared], labels=labels[shared], official_test=official[shared])

    def _labels(self, names: Sequence[str | None], classes: Sequence[str]) -> Indices:
        by_key = {class_key(name): index for index, name in enumerate(classes)}
        index = {name: by_key.get(class_key(name), UNLABELLED) for name in set(names) if name is not None}
        labels = np.array([UNLABELLED if name is None else index[name] for name in names], np.int64)
        strangers = sorted(name for name, label in index.items() if label == UNLABELLED)
        if len(strangers) == len(index):
            if strangers:
                self.progress.note(
                    f"{self.name} counts as unlabelled: none of {some(strangers, 4)} is among the classes "
                    f"({some(classes, 4)}), which are matched by name."
                )
        elif (left_out := int((labels == UNLABELLED).sum())) and not self.named:
            reason = f"are in classes that the source lacks ({some(strangers)})" if strangers else "have no class"
            self.progress.note(f"{self.name}: {left_out:,} image(s) {reason}, and count towards no accuracy.")
        return labels

    def _office_test(self) -> NDArray[np.bool_]:
        """⌊N/6/31⌋ images a class, as in the paper's code, chosen by the hash of their files."""
        hashes = [file_fingerprint(path) for path in self.listing.paths]
        by_class: dict[str | None, dict[str, int]] = {}
        for index, (name, digest) in enumerate(zip(self.listing.names, hashes, strict=True)):
            by_class.setdefault(name, {})[digest] = index
        test = np.zeros(len(hashes), bool)
        for members in by_class.values():
            test[[members[digest] for digest in sorted(members)[: len(hashes) // 6 // len(by_class)]]] = True
        return test
