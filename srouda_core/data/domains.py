"""One view of a named data set, a folder or a list file: its pixels, labels and official split."""

import hashlib
import mmap
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from ..config.names import FOLDER_DOMAINS, check_domain, named_domain
from ..config.schema import Kind, Ranges, Shape
from ..errors import UserError
from ..files import code_fingerprint, file_fingerprint, fingerprint, locked_in_turn, remove, replacing, stamps
from ..progress import Progress
from .copies import Sketches, sketches_of
from .folders import folder_table
from .images import Decoder, Header, Pixels, describe_failures, headers_of, ranges_of, read_each
from .label_files import file_table
from .named import NAMED, OFFICE_SIZES, fetched_folder, office_folder
from .shards import write_shard
from .table import UNLABELLED, Table, matched

Indices = NDArray[np.int64]

SMALL_SIDE = 64
SHARD_BYTES = 1 << 26
CHUNK_BYTES = 1 << 23


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels  # in memory or mapped from the cache, and for a named set at its own size
    shape: Shape
    labels: Indices  # UNLABELLED where an image has no class of the source's
    splits: NDArray[np.str_]  # train, val or test where the domain says so, and else empty
    paths: list[Path] | None = None
    is_users: bool = False
    own_side: float = 0  # of the median file
    origins: Indices | None = None  # of several sources: which one each image is from, the largest being 0

    @cached_property
    def hashes(self) -> Indices:
        return content_hashes(self.pixels)

    @property
    def tickets(self) -> Indices:
        """Hashes that stay the same when a colour image joins a grey domain."""
        return content_hashes(self.pixels[:, :1])

    def chunks(self, indices: Indices) -> Iterator[torch.Tensor]:
        for images in map(torch.from_numpy, chunks_of(self.pixels, indices, int(np.prod(self.shape)))):
            yield images if images.shape[1:] == self.shape else fitted(images.float(), self.shape).round().byte()

    def sketches(self) -> Sketches:
        parts = (sketches_of(images, self.own_side) for images in self.chunks(np.arange(len(self.labels))))
        return Sketches(*map(torch.cat, zip(*parts, strict=True)))

    def write(self, folder: Path, indices: Indices, with_labels: bool) -> None:
        per_shard = max(1, SHARD_BYTES // int(np.prod(self.shape)))
        for number, start in enumerate(range(0, len(indices), per_shard)):
            chosen = indices[start : start + per_shard]
            columns = {"labels": self.labels if with_labels else None, "domains": self.origins}
            extras = {name: torch.from_numpy(column[chosen]) for name, column in columns.items() if column is not None}
            write_shard(folder / f"{number:06d}.safetensors", torch.cat(list(self.chunks(chosen))), **extras)


def fitted(images: torch.Tensor, shape: Shape) -> torch.Tensor:
    if images.shape[2:] != shape[1:]:
        images = F.interpolate(images, shape[1:], mode="bilinear", antialias=True)
    if images.shape[1] > shape[0]:  # Pillow's weights, as for files
        images = (images * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    return images.expand(-1, *shape)


def chunks_of(pixels: Pixels, indices: Indices | None = None, image_bytes: int = 1) -> Iterator[Pixels]:
    """Copies of a few images at a time. Mapped pages are handed back, or the whole domain would count as memory."""
    indices, mapping = np.arange(len(pixels)) if indices is None else indices, getattr(pixels, "_mmap", None)
    size = max(1, CHUNK_BYTES // max(image_bytes, int(np.prod(pixels.shape[1:]))))
    for start in range(0, len(indices), size):
        yield np.ascontiguousarray(pixels[indices[start : start + size]])
        if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def content_hashes(pixels: Pixels) -> Indices:
    digests = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for chunk in chunks_of(pixels) for image in chunk)
    return np.frombuffer(digests, "<i8").astype(np.int64)


def _all_read(failures: Sequence[tuple[Path, Any]]) -> None:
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
        known = named_domain(check_domain(name, key))
        self.name, self.progress, self.named = known or name, progress, NAMED.get(known or "")
        self.is_users = not known or known in FOLDER_DOMAINS  # these have no official split, and go as any folder
        self.table = Table(name, [])
        if self.named is None:
            path = (
                (office_folder if known in OFFICE_SIZES else fetched_folder)(known)
                if known
                else Path(name).expanduser()
            )
            self.table = folder_table(path, source_classes, progress) if path.is_dir() else file_table(path)

    def classes(self) -> list[str]:
        return list(self.named.classes) if self.named else self.table.classes()

    def state(self) -> Any:
        """Changes whenever an image or a label does."""
        return [self.name, [row[1:] for row in self.table.rows], self.table.numbers, stamps(self.table.paths)]

    @cached_property
    def _headers(self) -> list[Header]:
        return headers_of(self.table.paths)

    @property
    def side(self) -> float:
        """The longer side of the median file; 0 for a named set."""
        return median([header.side for header in self._headers] or [0])

    @property
    def ranges(self) -> Ranges:
        return ranges_of(self._headers)

    def kind(self) -> Kind:
        """By size alone. It settles the input's size, and the recipe where nothing is measured."""
        return self.named.kind if self.named else "digits" if self.side <= SMALL_SIDE else "photos"

    def pixels(self, decoder: Decoder, cache: Path, later: Sequence[Domain] = ()) -> Pixels:
        paths = self.table.paths
        folder = cache / "domains" / fingerprint(Path(self.name).absolute(), decoder.shape, decoder.literal)
        file = folder / f"{fingerprint(stamps(paths), decoder.ranges, code_fingerprint('data.images'))}.pixels"
        with locked_in_turn(folder):
            if not file.exists():
                remove(folder)  # of the domain's earlier files
                self._spool(file, decoder, later)
            return np.memmap(file, np.uint8, "r", shape=(len(paths), *decoder.shape))

    def _spool(self, file: Path, decoder: Decoder, later: Sequence[Domain]) -> None:
        """The broken files of the `later` domains are named along with this one's, so that one round mends all."""
        paths, failures = self.table.paths, []
        with replacing(file) as draft, draft.open("wb") as spool:
            check_space(file.parent, len(paths) * int(np.prod(decoder.shape)))
            for path, result in self.progress.each(f"read {self.name}", read_each(decoder, paths), len(paths)):
                if isinstance(result, Exception):
                    failures.append((path, result))
                else:
                    spool.write(result.tobytes())
            others = read_each(decoder, (path for domain in later for path in domain.table.paths))
            _all_read(failures and failures + [pair for pair in others if isinstance(pair[1], Exception)])

    def decode(
        self,
        classes: Sequence[str],
        numbers: Mapping[str, int],
        decoder: Decoder,
        cache: Path,
        later: Sequence[Domain] = (),
    ) -> Decoded:
        if self.named:
            return self._decode_named(classes, decoder.shape)
        labels = np.array(self.table.labels(classes, numbers, self.progress), np.int64)
        splits = np.array([row.split or "" for row in self.table.rows]) if self.is_users else self._office_splits()
        return Decoded(
            self.pixels(decoder, cache, later),
            decoder.shape,
            labels,
            splits,
            self.table.paths,
            self.is_users,
            self.side,
        )

    def among(self, hashes: Indices, decoded: Decoded, decoder: Decoder, cache: Path) -> NDArray[np.bool_]:
        """Which images have one of these hashes; with a literal decoder, also as format 1 read them."""
        found = np.isin(decoded.hashes, hashes)
        if decoder.literal and self.table.rows:
            found |= np.isin(content_hashes(self.pixels(decoder, cache)), hashes)
        return found

    def _decode_named(self, classes: Sequence[str], shape: Shape) -> Decoded:
        assert self.named is not None
        parts, index = self.named.read(), matched(self.named.classes, classes, self.name)
        if not index:
            self.progress.note(f"{self.name} counts as unlabelled: its classes are not the source's, by name.")
        pixels, own = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        labels = np.array([index.get(name, UNLABELLED) for name in self.named.classes])[own]
        splits = np.where(np.arange(len(labels)) < len(parts[0][1]), "", "test")
        shared = labels != UNLABELLED
        if shared.all() or not shared.any() or len(parts) == 1:
            return Decoded(pixels, shape, labels, splits)
        # The CIFAR-10 and STL-10 benchmark is defined on the nine classes that they share.
        return Decoded(pixels[shared], shape, labels[shared], splits[shared])

    def _office_splits(self) -> NDArray[np.str_]:
        """⌊N/6/31⌋ test images a class, as in the paper's code, chosen by the hash of their files."""
        by_class: dict[str | None, dict[str, int]] = {}
        for index, row in enumerate(self.table.rows):
            by_class.setdefault(row.name, {})[file_fingerprint(row.path)] = index
        test = np.zeros(len(self.table.rows), bool)
        for members in by_class.values():
            test[[members[digest] for digest in sorted(members)[: len(test) // 6 // len(by_class)]]] = True
        return np.where(test, "test", "")
