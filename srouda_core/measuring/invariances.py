"""Which changes keep the class, by nearest neighbours among labelled source images, and which the target calls for."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..config.schema import Augment
from ..data.appearance import APPEARANCES, invert, stretched
from ..data.augment import augment, weakened
from .sample import Sample, resized

type Embed = Callable[[Tensor], Tensor]

SIDE = 64
DISTORTIONS = ("rotate", "zoom", "stretch", "shear", "shift", "warp", "stroke", "colour")
SHARES = (1.0, 0.5, 0.25)  # of the recipe's amount, tried in turn
COPIES = 3
TELLING = 0.8  # a space counts if its accuracy is this share of the best one's
# Shares of all images, and of one class, that make a collision, if they are beyond this many standard deviations.
MISLED, INTRUDING, SIGMAS = (0.03, 0.25), (0.1, 0.3), 2.5
TERRITORY = 0.2  # the share of its class that lies within an image's radius
NEEDED = (0.15, 0.35)  # the same, for what a change destroys to count as needed
SYMMETRIC = 0.3  # the share of images that are nearest to a mirror image, where half would be if all were alike
FOREIGN, CALLED_FOR = 0.15, 0.1  # a distance between looks, and the share of the target that must be so far off


def pixels(images: Tensor) -> Tensor:
    return resized(images, 16).flatten(1)


def spectrum(images: Tensor) -> Tensor:
    """Direction, size and fineness, wherever in the image they are."""
    grey = images.mean(1) - images.mean((1, 2, 3))[:, None, None]
    window = torch.hann_window(images.shape[-1], device=images.device)
    return F.normalize(torch.fft.rfft2(grey * window * window[:, None]).abs().flatten(1))


def outlines(images: Tensor) -> Tensor:
    """All that is left of an image whose colours, polarity and contrast may be any."""
    across, down = torch.gradient(images, dim=(2, 3))
    return stretched(across.hypot(down).mean(1, keepdim=True)).expand_as(images)


def _looks(images: Tensor) -> Tensor:
    """Blind to shape: the ground's colour, the darkest and lightest grey, the saturation and the grain."""
    images = resized(images, 32)
    grey, rim = images.mean(1), torch.cat([images[..., [0, -1], :], images[..., [0, -1]].mT], 2).flatten(2)
    grain = grey.diff().abs().flatten(1).quantile(0.25, 1)
    saturation = (images.amax(1) - images.amin(1)).mean((1, 2))
    extremes = grey.flatten(1).aminmax(dim=1)
    return torch.stack([rim.median(2).values.mean(1), extremes.min, extremes.max, 2 * saturation, 10 * grain], 1)


class Space:
    """Classifies each source image by its nearest neighbour among the others."""

    def __init__(self, embed: Embed, images: Tensor, labels: Tensor) -> None:
        self.embed, self.labels, self.points = embed, labels, embed(images)
        self.same_class, self.distances = labels == labels[:, None], self._distances(self.points)
        self.right = self._is_right(self.distances)
        self.accuracy = float(self.right.float().mean())
        own = self.distances.masked_fill(~self.same_class, torch.inf).sort(1).values
        self.radius = own.gather(1, (self.same_class.sum(1, keepdim=True) * TERRITORY).long()).nan_to_num(posinf=0)[
            :, 0
        ]

    def _distances(self, points: Tensor) -> Tensor:
        """From each of `points` to each source image but its own original."""
        return torch.cdist(points, self.points).fill_diagonal_(torch.inf)

    def _is_right(self, distances: Tensor) -> Tensor:
        return self.labels[distances.argmin(1) % len(self.labels)] == self.labels

    def _intrudes(self, distances: Tensor) -> Tensor:
        """Which points lie among another class's images, as closely as those do."""
        distance, nearest = distances.min(1)
        return ((self.labels[nearest] != self.labels) & (distance < self.radius[nearest])).float()

    def is_real(self, lost: Tensor, overall: float, in_a_class: float) -> bool:
        def beyond(groups: Tensor, least: float) -> bool:
            net, moved = groups.bincount(lost), groups.bincount(lost.square())
            return bool(((net > least * groups.bincount()) & (net > SIGMAS * moved.sqrt())).any())

        return beyond(torch.zeros_like(self.labels), overall) or beyond(self.labels, in_a_class)

    def collides(self, copies: Sequence[Tensor], blurred: bool = False) -> bool:
        """Whether changed copies, with their labels, mislead the neighbours, or land within other classes.

        The second also shows in a source so dense that no copy is ever an image's nearest neighbour. It cannot
        judge `blurred` copies, which lie close to everything.
        """
        changed = [self._distances(self.embed(images)) for images in copies]
        misled = self.right.float() - self._is_right(torch.cat([self.distances, *changed]).T).float()
        intruding = torch.stack([*map(self._intrudes, changed)]).mean(0) - self._intrudes(self.distances)
        return self.is_real(misled, *MISLED) or (not blurred and self.is_real(intruding, *INTRUDING))

    def share_nearer_to(self, copies: Tensor) -> float:
        return float((self._distances(self.embed(copies)).amin(0) < self.distances.amin(0)).float().mean())


class Invariances:
    def __init__(self, sample: Sample, pretrained: Embed | None = None) -> None:
        side = min(SIDE, sample.source.shape[-1])
        self.source, self.target, self.labels = (
            resized(sample.source, side),
            resized(sample.target, side),
            sample.labels,
        )
        self.spaces = [Space(embed, self.source, self.labels) for embed in filter(None, (pixels, spectrum, pretrained))]
        self.best = max(self.spaces, key=lambda space: space.accuracy)

    def _collides(self, copies: Sequence[Tensor], blurred: bool = False) -> bool:
        telling = [space for space in self.spaces if space.accuracy >= TELLING * self.best.accuracy]
        return any(space.collides(copies, blurred) for space in telling)

    def _is_needed(self, without: Embed) -> bool:
        """Whether the classes rest on what `without` takes out of an image. Copies would be too varied to show it."""
        left = (Space(space.embed, without(self.source), self.labels).right for space in self.spaces)
        return all(self.best.is_real(self.best.right.float() - right.float(), *NEEDED) for right in left)

    def mirror_keeps_class(self) -> bool:
        return not self._collides([self.source.flip(3)])

    def source_is_symmetric(self) -> bool:
        return self.spaces[0].share_nearer_to(self.source.flip(3)) > SYMMETRIC

    def distortion_shares(self, recipe: Augment) -> dict[str, float]:
        """The largest share of each of the recipe's amounts at which the classes stay apart."""
        nothing = weakened(recipe, 0).model_copy(update={"flip": False})

        def keeps_class(name: str, share: float) -> bool:
            change = nothing.model_copy(update={name: share * getattr(recipe, name)})
            return not self._collides([augment(self.source, change) for _ in range(COPIES)], name == "stroke")

        wanted = [name for name in DISTORTIONS if getattr(recipe, name)]
        shares = {name: next(filter(partial(keeps_class, name), SHARES), 0.0) for name in wanted}
        has_strokes = bool((self.source == self.source[:, :1]).all()) and not self._is_needed(stretched)
        return shares if has_strokes or "stroke" not in shares else shares | {"stroke": 0.0}

    def appearances(self) -> dict[str, tuple[float, bool]]:
        """For each change that the target calls for: the share of it that only then looks like the source, and whether
        the change keeps the class. Each is tried on top of the milder ones that were taken."""
        tests: dict[str, Callable[[], bool]] = {
            "invert": lambda: self._collides([invert(self.source)]),
            "light": partial(self._is_needed, stretched),
            "texture": partial(self._is_needed, outlines),
        }
        images, looks, found = self.source, _looks(self.target), {}
        distance = torch.cdist(looks, _looks(images)).amin(1)
        for name, change in APPEARANCES.items():
            changed = change(images)
            nearer = torch.cdist(looks, _looks(changed)).amin(1)
            share = float(((distance > FOREIGN) & (nearer < 0.75 * distance)).float().mean())
            if share > CALLED_FOR:
                found[name] = (share, not tests[name]())
                if found[name][1]:
                    images, distance = torch.cat([images, changed]), distance.minimum(nearer)
        return found

    def contrast(self) -> float:
        """How far the figure lies from the ground in the target's fainter images, from 0 to 1."""
        values = resized(self.target, 32).flatten(2)
        return float((values - values.median(2, keepdim=True).values).abs().mean(1).quantile(0.97, 1).quantile(0.1))
