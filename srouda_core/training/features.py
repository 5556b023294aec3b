"""A frozen encoder's features, computed once for each image and kept."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..config.schema import Settings
from ..data.augment import augment, for_target, mask_patches
from ..data.domains import content_hashes
from ..data.prepared import TrainingData
from ..data.shards import ImageSet
from ..files import fingerprint, locked_in_turn
from ..hardware import chunk_size, pick_precision, seeded
from ..methods.views import FeatureViews, PixelViews, Views
from ..models.classifier import Classifier, evaluating
from ..models.frozen import Frozen
from ..progress import Progress
from . import group
from .records import Features

IMAGES_A_FILE = 256
MASKED_IMAGES = 256  # each costs another pass of the encoder; a head on frozen features gains little from more


def _kept(folders: Sequence[Path], wanted: set[int]) -> dict[int, Tensor]:
    folders = folders if wanted else []
    files = (Features.read(file)[1] for folder in folders for file in sorted(folder.glob("[!.]*.safetensors")))
    rows = (zip(tensors["hashes"].tolist(), tensors["features"], strict=True) for tensors in files)
    return {digest: row for part in rows for digest, row in part if digest in wanted}


def _keep(folder: Path, hashes: list[int], features: Tensor) -> None:
    tensors = {"hashes": torch.tensor(hashes), "features": features}
    with locked_in_turn(folder):
        Features().write(folder / f"{fingerprint(hashes)}.safetensors", tensors)


def teacher_views(
    teacher: Classifier, settings: Settings, data: TrainingData, caches: Sequence[Path], progress: Progress
) -> Views:
    """Features are written to the first of the caches, and looked for in all."""
    pretrain, network = settings.pretrain, teacher.network
    if not pretrain.frozen:
        return PixelViews(teacher, pretrain)

    device = network.mean.device
    precision = pick_precision(device, settings.precision)
    weights = hashlib.sha256()
    for tensor in network.backbone.state_dict().values():
        weights.update(tensor.cpu().flatten().numpy().tobytes())
    key = fingerprint(weights.hexdigest(), teacher.architecture.resolution, precision, device.type)
    with seeded(0, device):
        noise = teacher.pool(torch.rand(2, *data.input_shape, device=device))
    probe = network.normalise(noise)
    encoder = Frozen(network.backbone, precision, probe)
    size = min(chunk_size(probe), 128 if device.type == "cuda" else 8)

    def features(name: str, images: ImageSet, view: Callable[[Tensor], Tensor], most: int | None = None) -> Tensor:
        with seeded(0, device):  # what the view does to fixed images stands for its settings and its code
            effect = (16 * network.normalise(view(noise.clone()))).round().sum((1, 2)).tolist()
        home = Path("features", fingerprint(key, effect))
        hashes = np.concatenate([content_hashes(shard.numpy()) for shard in images.shards])[:most].tolist()
        known = _kept([caches[0] / home], set(hashes))
        if borrowed := _kept([folder / home for folder in caches[1:]], set(hashes) - known.keys()):
            _keep(caches[0] / home, [*borrowed], torch.stack([*borrowed.values()]))
        known |= borrowed
        missing = list({digest: index for index, digest in enumerate(hashes) if digest not in known}.values())
        group.wait_for_all()
        mine = missing[group.rank() :: group.size()]
        with progress.task(f"{name} features", len(mine)) as advance, torch.no_grad(), evaluating(network):
            for indices in batched(mine, IMAGES_A_FILE, strict=False):
                parts = []
                for chunk in torch.tensor(indices).split(size):
                    pixels = list(teacher.pool(images.batch(chunk, device).images).split(1))
                    for place, index in enumerate(chunk.tolist()):
                        with seeded(hashes[index] % 2**63, device):
                            pixels[place] = view(pixels[place])
                    # Always a whole chunk, so that an image's features do not depend on which others were kept.
                    whole = torch.cat(pixels + pixels[:1] * (size - len(pixels)))
                    parts.append(encoder(network.normalise(whole))[: len(chunk)].bfloat16())
                    advance(len(chunk))
                _keep(caches[0] / home, [hashes[index] for index in indices], torch.cat(parts))
        group.wait_for_all()
        known |= _kept([caches[0] / home], set(hashes) - known.keys())
        return torch.stack([known[digest] for digest in hashes]).to(device)

    changes = for_target(pretrain.augment, pretrain.target_augment, data.input_shape[0])

    def masked(pixels: Tensor) -> Tensor:
        return mask_patches(augment(pixels, changes), pretrain.rma, pretrain.rma_patch)

    source, target = (features(name, getattr(data, name), lambda pixels: pixels) for name in ("source", "target"))
    first = features("masked", data.target, masked, MASKED_IMAGES)
    return FeatureViews(teacher, source, target, torch.cat([first, target[len(first) :]]))
