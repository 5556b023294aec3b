"""A split on disk: numbered safetensors files of uint8 images, read without loading them whole."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from ..errors import UserError
from ..files import fingerprint
from ..hardware import gpu_memory
from ..records import Record

# Up to this size a split is joined into one tensor, on the device; a larger one stays mapped from its files.
RESIDENT_BYTES, RESIDENT_GPU_SHARE = 1 << 27, 0.05


class ShardRecord(Record):
    KIND = "shard"
    format: int = 2  # labels may be STRANGER, and a source's images may have `domains`
    digest: str  # of the images


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, so that the host prepares the next batch while the GPU works."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class Batch:
    read: Callable[[], Tensor]
    indices: Tensor
    labels: Tensor | None = None
    domains: Tensor | None = None

    @cached_property
    def images(self) -> Tensor:
        """Float, in [0, 1]. Read at first use: a frozen teacher needs the indices alone."""
        pixels = self.read()
        return pixels.float() if pixels.is_floating_point() else pixels.float().div_(255)

    @property
    def true_labels(self) -> Tensor:
        assert self.labels is not None, "this stream has no labels"
        return self.labels


class ImageSet:
    def __init__(
        self, shards: list[Tensor], labels: Tensor | None, digests: list[str], domains: Tensor | None = None
    ) -> None:
        self.shards, self.labels, self.digests, self.domains = shards, labels, digests, domains
        self._joined: Tensor | None = None

    @classmethod
    def open(cls, folder: Path) -> ImageSet:
        files = [
            ShardRecord.read(path, mapped=True) for path in sorted(folder.glob("[0-9]*.safetensors")) if path.is_file()
        ]
        if not files:
            raise UserError(f"{folder} holds no prepared images. Run `prepare` first.")
        labels, domains = (
            torch.cat([tensors[name] for _, tensors in files]) if name in files[0][1] else None
            for name in ("labels", "domains")
        )
        return cls([tensors["images"] for _, tensors in files], labels, [record.digest for record, _ in files], domains)

    @classmethod
    def of(cls, images: Tensor, labels: Tensor | None = None, domains: Tensor | None = None) -> ImageSet:
        return cls([images], labels, [_digest(images)], domains)

    def pooled(self, pool: Callable[[Tensor], Tensor]) -> ImageSet:
        shards = [torch.cat([pool(part.float()).round().byte() for part in shard.split(64)]) for shard in self.shards]
        return ImageSet(shards, self.labels, self.digests, self.domains)

    def __len__(self) -> int:
        return sum(map(len, self.shards))

    @property
    def emphasis(self) -> Tensor:
        """How much each image weighs. A source counts as the root of its size, so that a few images are not drowned."""
        return torch.ones(len(self)) if self.domains is None else self.domains.bincount()[self.domains] ** -0.5

    def fingerprint(self) -> str:
        return fingerprint(self.digests, [_digest(extra) for extra in (self.labels, self.domains) if extra is not None])

    def batch(self, indices: Tensor, device: torch.device) -> Batch:
        """`indices` lie on the CPU."""
        on_device = to_device(indices, device)
        extras = [None if extra is None else to_device(extra[indices], device) for extra in (self.labels, self.domains)]
        most = RESIDENT_BYTES if device.type == "cpu" else RESIDENT_GPU_SHARE * gpu_memory(device)
        if sum(shard.nbytes for shard in self.shards) > most:
            return Batch(lambda: to_device(self._gather(indices), device), on_device, *extras)
        if self._joined is None or self._joined.device.type != device.type:
            self._joined = torch.cat(self.shards).to(device)
        return Batch(partial(self._joined.index_select, 0, on_device), on_device, *extras)

    def _gather(self, indices: Tensor) -> Tensor:
        per_shard = len(self.shards[0])
        if len(self.shards) == 1:
            return self.shards[0][indices]
        images = torch.empty((len(indices), *self.shards[0].shape[1:]), dtype=torch.uint8)
        for shard in (indices // per_shard).unique().tolist():
            rows = (indices // per_shard == shard).nonzero().flatten()
            images.index_copy_(0, rows, self.shards[shard].index_select(0, indices[rows] % per_shard))
        return images


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.contiguous().numpy().data).hexdigest()[:16]


def write_shard(path: Path, images: Tensor, **extras: Tensor) -> None:
    ShardRecord(digest=_digest(images)).write(path, {"images": images, **extras})
