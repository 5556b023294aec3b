"""Changes of appearance: polarity, lighting, and colour with texture. None moves anything in the image."""

import torch
from torch import Tensor
from torch.nn import functional as F

NOISE = 0.04
GROUND_FIELDS = ((3, 0.25), (8, 0.15), (20, 0.1))  # knots along a side, and the most spread


def uniform(images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """One number for each image, or for each of its channels."""
    return images.new_empty(len(images), channels, 1, 1).uniform_(low, high)


def _field(images: Tensor, knots: int, channels: int = 1) -> Tensor:
    """A smooth random surface for each image, with a random spread of at most 1."""
    coarse = torch.randn(len(images), channels, knots, knots, device=images.device) * uniform(images, 0, 1)
    return F.interpolate(coarse, images.shape[2:], mode="bilinear", align_corners=True)


def invert(images: Tensor) -> Tensor:
    """Swaps dark and light, and keeps each hue, which may be the class."""
    return images + (1 - images.amax(1, keepdim=True) - images.amin(1, keepdim=True))


def relight(images: Tensor) -> Tensor:
    """Other black and white points, uneven light, a slight tint and sensor noise. Dark stays darker than light."""
    contrast = uniform(images, 0.3, 1)
    lit = (uniform(images, 0, 1) * (1 - contrast) + contrast * images) * (1 + 0.2 * _field(images, 3))
    noise = torch.randn_like(images[:, :1]) * uniform(images, 0, NOISE)
    return (lit * uniform(images, 0.9, 1.1, images.shape[1]) + noise).clamp_(0, 1)


def _randomly_convolved(images: Tensor) -> Tensor:
    """To one channel that spans [0, 1], with each image's own 3×3 kernel (Xu et al. 2021)."""
    count, channels = images.shape[:2]
    kernels = torch.randn(count, channels, 3, 3, device=images.device) * uniform(images, 0, 1) ** 2 * 0.3
    kernels[:, :, 1, 1] += uniform(images, 0.5, 1.5, channels).flatten(1) / channels
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate").flatten(0, 1)[None]
    return stretched(F.conv2d(padded, kernels, groups=count).transpose(0, 1))


def stretched(images: Tensor) -> Tensor:
    """Each image from its darkest value to its lightest."""
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return (images - low) / (high - low).clamp(min=1e-3)


def retexture(images: Tensor) -> Tensor:
    """A random convolution, whose dark parts get a coloured texture, and the rest a colour or its negative."""
    channels = images.shape[1]
    ground = uniform(images, 0, 1) + uniform(images, -0.3, 0.3, channels) + 0.1 * _field(images, 4, channels)
    ground = (ground + sum(spread * _field(images, knots) for knots, spread in GROUND_FIELDS)).clamp_(0, 1)
    ink = uniform(images, 0, 1, channels) + 0.1 * _field(images, 4)
    ink += 0.2 * (ink - ground).mean((2, 3), keepdim=True).sign()  # in the ground's colour it could not be seen
    return ground.lerp(
        torch.where(uniform(images, 0, 1) < 0.5, 1 - ground, ink.clamp_(0, 1)), _randomly_convolved(images)
    )


def with_tones_of(examples: Tensor, images: Tensor) -> Tensor:
    """Gives each image the histogram of brightness of one of at least as many examples, and keeps its hues."""
    grey = images.mean(1, keepdim=True).flatten(2)
    tones = examples[: len(images)].mean(1, keepdim=True).flatten(2).sort(2).values
    shift = torch.empty_like(grey).scatter_(2, grey.argsort(dim=2, stable=True), tones) - grey
    return (images + shift.view(len(images), 1, *images.shape[2:])).clamp_(0, 1)


# By their keys in the settings, the mildest first.
APPEARANCES = {"invert": invert, "light": relight, "texture": retexture}
