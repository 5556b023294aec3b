"""The classifier: pixels in [0, 1] → pooling → normalisation → backbone → head → logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from ..config.schema import Ranges, Side
from ..hardware import autocast
from .backbones import build_backbone
from .intervals import Box


@dataclass(frozen=True)
class Architecture:
    backbone: str
    resolution: Side  # the side that images are averaged down to, or enlarged to
    bottleneck: int
    classes: tuple[str, ...]
    input_shape: tuple[Annotated[int, Field(ge=1, le=3)], Side, Side]
    mirror: bool = False  # answers with the mean over each image and its mirror image
    dead_zone: float = 0  # pixel values this close to black, or to white, all count as one


class Outputs(NamedTuple):
    features: Tensor
    logits: Tensor

    def split(self, sizes: Sequence[int]) -> list[Outputs]:
        return [Outputs(*pair) for pair in zip(self.features.split(sizes), self.logits.split(sizes), strict=True)]


def clamp_passing_gradient(pixels: Tensor, low: float, high: float) -> Tensor:
    """The gradient passes as if nothing were cut, or attacks would stall on pixels that they could move out."""
    clamped = pixels.clamp(low, high)
    return clamped if isinstance(pixels, Box) else clamped.detach() + (pixels - pixels.detach())


class Head(nn.Module):
    def __init__(self, width: int, bottleneck: int, classes: int) -> None:
        super().__init__()
        layers = [nn.Linear(width, bottleneck), nn.BatchNorm1d(bottleneck), nn.ReLU()] if bottleneck else []
        self.neck = nn.Sequential(*layers)
        self.linear = nn.Linear(bottleneck or width, classes)

    def outputs(self, embeddings: Tensor) -> Outputs:
        features = self.neck(embeddings)
        return Outputs(features, self.linear(features))

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.outputs(embeddings).logits


class Network(nn.Module):
    """The classifier behind its pooling. Training augments and attacks at this size, which costs less."""

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, weights: str) -> None:
        super().__init__()
        backbone = build_backbone(architecture.backbone, architecture.input_shape[0], architecture.resolution, weights)
        self.register_buffer("mean", torch.tensor(backbone.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(backbone.std).view(-1, 1, 1))
        self.backbone = backbone.module
        self.head = Head(backbone.width, architecture.bottleneck, len(architecture.classes))
        self.dead_zone = architecture.dead_zone
        # Behind the pooling, so that training attacks the image's own pixels.
        small = architecture.input_shape[1] < architecture.resolution
        self.enlarge = nn.Upsample(architecture.resolution, mode="bilinear") if small else nn.Identity()
        self.precision = torch.float32  # of the backbone; heads and losses always compute in fp32

    def normalise(self, pixels: Tensor) -> Tensor:
        """Also spreads grey over a colour backbone's channels."""
        if self.dead_zone:
            pixels = clamp_passing_gradient(pixels, self.dead_zone, 1 - self.dead_zone)
        return self.enlarge(((pixels - self.mean) / self.std).to(memory_format=torch.channels_last))  # type: ignore[no-any-return]

    def embed(self, pixels: Tensor) -> Tensor:
        normalised = self.normalise(pixels)
        with autocast(self.mean.device, self.precision):
            embeddings: Tensor = self.backbone(normalised)
        return embeddings.float()

    def outputs(self, pixels: Tensor) -> Outputs:
        return self.head.outputs(self.embed(pixels))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.outputs(pixels).logits


class Classifier(nn.Module):
    def __init__(self, architecture: Architecture, weights: str = "none") -> None:
        super().__init__()
        self.architecture = architecture
        self.classes = list(architecture.classes)
        self.input_shape = architecture.input_shape
        self.ranges: Ranges = {}  # by which deep images are scaled to [0, 1]
        self.threshold = 0.0  # the model declines an image when its largest probability is under this
        factor, remainder = divmod(architecture.input_shape[1], architecture.resolution)
        self.pool: nn.Module = nn.AvgPool2d(factor) if factor > 1 else nn.Identity()
        if factor and remainder:
            self.pool = nn.AdaptiveAvgPool2d(architecture.resolution)
        self.network = Network(architecture, weights)

    def pooled(self, pixels: Tensor) -> Tensor:
        """For training, whose images may have been pooled once and for all."""
        return pixels if pixels.shape[-1] <= self.architecture.resolution else self.pool(pixels)

    def set_dead_zone(self, width: float) -> None:
        self.architecture, self.network.dead_zone = replace(self.architecture, dead_zone=width), width

    def outputs(self, pixels: Tensor) -> Outputs:
        pooled = self.pool(pixels)
        if not self.architecture.mirror:
            return self.network.outputs(pooled)
        both = self.network.outputs(torch.cat([pooled, pooled.flip(3)]))
        return Outputs(*(part.unflatten(0, (2, -1)).mean(0) for part in both))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.outputs(pixels).logits


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode inside the block; afterwards each submodule is in the mode it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def computing_in(model: nn.Module, precision: torch.dtype) -> Iterator[None]:
    networks = [(module, module.precision) for module in model.modules() if isinstance(module, Network)]
    for network, _ in networks:
        network.precision = precision
    try:
        yield
    finally:
        for network, before in networks:
            network.precision = before
