"""Augmentation of whole batches, on their device, and random masked augmentation (RMA)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..config.schema import Augment
from .appearance import APPEARANCES, uniform

WARP_KNOTS = 5


def _either_way(images: Tensor, most: float) -> Tensor:
    """One number in [−most, most] for each image."""
    return uniform(images, -most, most)


def _background(images: Tensor) -> Tensor:
    corners = images[:, :, :: images.shape[2] - 1, :: images.shape[3] - 1]
    return corners.flatten(2).median(2).values[..., None, None]


def _distort(images: Tensor, settings: Augment, sampling: str = "bilinear") -> Tensor:
    """An affine map plus a smooth warp, sampled once. Uncovered parts take the colour of the corners."""
    angle = _either_way(images, math.radians(settings.rotate))
    zoom = _either_way(images, settings.zoom).exp()
    width = _either_way(images, settings.stretch).exp()
    if settings.flip:
        width = width.copysign(_either_way(images, 1))
    line = torch.linspace(-1, 1, WARP_KNOTS, device=images.device)
    x, y = line * width * zoom, line[:, None] * zoom
    knots = torch.cat(
        [
            angle.cos() * x
            + (_either_way(images, settings.shear) - angle.sin()) * y
            + _either_way(images, settings.shift),
            angle.sin() * x + angle.cos() * y + _either_way(images, settings.shift),
        ],
        dim=1,
    )
    knots += settings.warp * torch.randn_like(knots)
    grid = F.interpolate(knots, images.shape[2:], mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
    background = _background(images)
    return F.grid_sample(images - background, grid, sampling, align_corners=True) + background


def _thicken(ink: Tensor, strength: float) -> Tensor:
    padded = F.pad(ink, (1, 1, 1, 1))
    wide = padded[..., :-2].maximum(padded[..., 1:-1]).maximum(padded[..., 2:])
    thick = wide[..., :-2, :].maximum(wide[..., 1:-1, :]).maximum(wide[..., 2:, :])
    return ink.lerp(thick, _either_way(ink, 2 * strength).clamp(0, 1))


def _rescan(ink: Tensor, strength: float) -> Tensor:
    """As another scanner would see it: coarser, and with other black and white points."""
    coarse = F.interpolate(F.avg_pool2d(ink, 4), ink.shape[2:], mode="bilinear")
    ink = ink.lerp(coarse, (_either_way(ink, 0.75) + 0.25).clamp(0, 1) * strength)
    ink = ink / ink.amax((1, 2, 3), keepdim=True).clamp(min=0.3)
    black, white = _either_way(ink, 0.35 * strength).relu(), 1 - _either_way(ink, 0.5 * strength).relu()
    return (ink - black) / (white - black)


def _recolour(images: Tensor, strength: float) -> Tensor:
    images = images.mean(1, keepdim=True).lerp(images, 1 + _either_way(images, strength))
    images = images.mean((1, 2, 3), keepdim=True).lerp(images, 1 + _either_way(images, strength))
    return images * (1 + _either_way(images, strength))


def weakened(settings: Augment, share: float) -> Augment:
    return settings.model_copy(update={name: share * most for name, most in settings if name != "flip"})


def for_target(settings: Augment, share: float, channels: int) -> Augment:
    """Target images have their own appearance already, and strokes can be told only on a plain, grey ground."""
    plain = channels == 1 and not (settings.light or settings.texture)
    return weakened(settings, share).model_copy(update=dict.fromkeys([*APPEARANCES, *["stroke"] * (not plain)], 0))


def augment(images: Tensor, settings: Augment, sampling: str = "bilinear") -> Tensor:
    # Strokes are bright on dark while they are changed, whichever way the image has them.
    if settings.stroke:
        paper = _background(images).round()
        ink = _distort(_thicken((images - paper).abs(), settings.stroke), settings)
        images = (_rescan(ink, settings.stroke).clamp(0, 1) - paper).abs()
    else:
        images = _distort(images, settings, sampling)
    for name, change in APPEARANCES.items():
        if share := getattr(settings, name):
            images = torch.where(uniform(images, 0, 1) < share, change(images), images)
    return (_recolour(images, settings.colour) if settings.colour else images).clamp_(0, 1)


def mask_patches(images: Tensor, share: float, patch: int) -> Tensor:
    """RMA (Eq. 5): blacks out each square patch with probability `share`."""
    height, width = images.shape[2:]
    kept = torch.rand(len(images), 1, -(-height // patch), -(-width // patch), device=images.device) >= share
    return images * kept.repeat_interleave(patch, 2).repeat_interleave(patch, 3)[..., :height, :width]
