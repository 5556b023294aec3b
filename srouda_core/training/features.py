"""A frozen encoder's features, computed once for each shard and kept."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..config.schema import Settings
from ..data.augment import augment, for_target, mask_patches
from ..data.prepared import TrainingData
from ..data.shards import ImageSet, to_device
from ..files import fingerprint
from ..hardware import chunk_size, pick_precision, seeded
from ..methods.views import FeatureViews, PixelViews, Views
from ..models.classifier import Classifier, evaluating
from ..models.frozen import Frozen
from ..progress import Progress
from . import group
from .records import Features
from .sampler import derived_seed


def teacher_views(
    teacher: Classifier, settings: Settings, data: TrainingData, cache: Path, progress: Progress
) -> Views:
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

    def features(name: str, images: ImageSet, view: Callable[[Tensor], Tensor]) -> Tensor:
        with seeded(0, device):  # what the view does to fixed images stands for its settings and its code
            effect = (16 * network.normalise(view(noise.clone()))).round().sum((1, 2)).tolist()
        files = [cache / "features" / f"{fingerprint(key, digest, effect)}.safetensors" for digest in images.digests]
        missing = [pair for pair in zip(files, images.shards, strict=True) if not pair[0].exists()]
        group.wait_for_all()
        mine = missing[group.rank() :: group.size()]
        with progress.task(f"{name} features", sum(len(shard) for _, shard in mine)) as advance:
            for file, shard in mine:
                parts = []
                with (
                    seeded(derived_seed(images.digests[files.index(file)]), device),
                    torch.no_grad(),
                    evaluating(network),
                ):
                    for chunk in shard.split(chunk_size(probe)):
                        pixels = view(teacher.pool(to_device(chunk, device) / 255))
                        parts.append(encoder(network.normalise(pixels)).bfloat16())
                        advance(len(chunk))
                Features().write(file, {"features": torch.cat(parts)})
        group.wait_for_all()
        return torch.cat([Features.read(file)[1]["features"] for file in files]).to(device)

    changes = for_target(pretrain.augment, pretrain.target_augment, data.input_shape[0])

    def masked(pixels: Tensor) -> Tensor:
        return mask_patches(augment(pixels, changes), pretrain.rma, pretrain.rma_patch)

    return FeatureViews(
        teacher,
        features("source", data.source, lambda pixels: pixels),
        features("target", data.target, lambda pixels: pixels),
        features("masked", data.target, masked),
    )
