"""Which images train and which test. Order and split follow from content alone, never from a name or a label."""

import numpy as np

from .domains import Decoded, Indices


def in_content_order(domain: Decoded, indices: Indices) -> Indices:
    """Equal images are ordered by label, which changes nothing where the labels are then dropped."""
    return indices[np.lexsort((domain.labels[indices], domain.hashes[indices]))]


def everything(domain: Decoded) -> Indices:
    return in_content_order(domain, np.arange(len(domain.labels)))


def held_out(domain: Decoded) -> Indices:
    """The official test split, or else a fifth of the distinct images."""
    test = domain.official_test
    if test is None:
        distinct = np.unique(domain.hashes)
        test = np.isin(domain.hashes, distinct[: max(1, len(distinct) // 5)])
    return in_content_order(domain, np.flatnonzero(test))


def without(domain: Decoded, excluded_hashes: Indices) -> Indices:
    return in_content_order(domain, np.flatnonzero(~np.isin(domain.hashes, excluded_hashes)))
