"""Finds near-duplicates: re-saved, resized and brightened copies, and the frames of a burst."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

Groups = NDArray[np.int64]  # for each image, a number that it shares with its copies

SIDE = 12
# Distances between unit vectors. Drawings lie closer by chance than photos do, so they need a closer match.
TIGHT, MIDDLING, LOOSE = 0.06, 0.14, 0.42
SMALL_SIDE = 64  # drawings whose files are this small get the closest match
DRAWN, SHADED = 0.14, 0.22  # the share of an image's variance that two grey levels leave unexplained
TABLES, BLOCK, BITS = 16, 256, 24
LARGEST_SHARE, LARGEST_COUNT = 0.2, 50  # a larger group is what the domain looks like, not a set of copies


class Sketches(NamedTuple):
    points: Tensor
    reach: Tensor  # how far a copy may lie


def sketches_of(images: Tensor, own_side: float = torch.inf) -> Sketches:
    """Of uint8 images: the grey picture at unit contrast, and a little of its colour and brightness."""
    small = F.adaptive_avg_pool2d(images.float(), 2 * SIDE).expand(-1, 3, -1, -1) / 255
    grey, colour = small.mean(1), small.mean((2, 3))
    picture = F.interpolate(grey[:, None], SIDE, mode="bilinear", antialias=True).flatten(1)
    picture = F.normalize(picture - picture.mean(1, keepdim=True), eps=0.05)
    brightness = colour.mean(1, keepdim=True)
    points = torch.cat([picture, 2 * (colour - brightness), 0.4 * brightness], 1)

    levels = (grey - grey.mean((1, 2), keepdim=True)).flatten(1).sort(1).values
    below = torch.arange(1, levels.shape[1])
    explained = (levels.cumsum(1)[:, :-1].square() / (below * (levels.shape[1] - below))).amax(1)
    shading = 1 - explained / levels.square().mean(1).clamp(min=1e-8)
    least = TIGHT if min(own_side, images.shape[-1]) <= SMALL_SIDE else MIDDLING
    shaded = ((shading - DRAWN) / (SHADED - DRAWN)).clamp(0, 1) * (explained > 1e-4)
    return Sketches(points, least + (LOOSE - least) * shaded)


def _linked(points: Tensor, reach: Tensor) -> Groups:
    """Sorting by random hyperplanes brings close points into one block, within which all pairs are compared."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, generator = len(points), torch.Generator().manual_seed(0)
    groups = np.arange(count)
    for _ in range(TABLES if count > BLOCK else 1):
        sides = points @ torch.randn(points.shape[1], BITS, generator=generator)
        order = ((sides > sides.median(0).values).long() << torch.arange(BITS)).sum(1).argsort(stable=True)
        pairs = []
        for block in order.split(BLOCK):
            close = torch.cdist(points[block], points[block]) < reach[block].minimum(reach[block, None])
            pairs.append(block[close.triu(1).nonzero()])
        first, second = groups[torch.cat(pairs).numpy()].T
        groups = connected_components(coo_array((np.ones(len(first)), (first, second)), (count, count)))[1][groups]
    return groups


def copy_groups(sketches: Sketches, hashes: NDArray[np.int64]) -> Groups:
    """They follow from the images' content alone, whatever their order."""
    _, distinct, same = np.unique(hashes, return_index=True, return_inverse=True)
    points, reach = (part[torch.from_numpy(distinct)] for part in sketches)
    groups, members = np.arange(len(distinct)), np.arange(len(distinct))
    for most in (LOOSE, MIDDLING, TIGHT, TIGHT / 4):
        rows = torch.from_numpy(members)
        found = _linked(points[rows], reach[rows].clamp(max=most))
        fits = np.bincount(found)[found] <= max(LARGEST_COUNT, LARGEST_SHARE * len(distinct))
        _, first, place = np.unique(found, return_index=True, return_inverse=True)
        groups[members[fits]] = members[first][place][fits]
        if not len(members := members[~fits]):
            break
    return groups[same]
