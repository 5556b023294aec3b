"""The one split: which images train and which test.

In order of precedence: the user's own split; near-duplicates on one side; every source class trains; an image keeps its
side as the data grows. A named domain has a fixed split. Order and split follow from content, not from target labels.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .copies import Groups, Sketches, copy_groups
from .domains import Decoded, Indices
from .prepared import Duplicates
from .table import UNLABELLED

Mask = NDArray[np.bool_]

FIFTH = 5


class Splits(NamedTuple):
    source_train: Indices
    source_test: Indices
    target_train: Indices
    target_test: Indices  # into the given test set, if there is one
    duplicates: Duplicates


def in_content_order(domain: Decoded, chosen: Mask) -> Indices:
    """Equal images are ordered by label, which changes nothing where the labels are then dropped."""
    indices = np.flatnonzero(chosen)
    return indices[np.lexsort((domain.labels[indices], domain.hashes[indices]))]


def labelled(domain: Decoded, chosen: Mask) -> Mask:
    """The chosen images that have a label, or all of them if none has."""
    known = chosen & (domain.labels != UNLABELLED)
    return known if known.any() else chosen


def own_test(domain: Decoded) -> Mask | None:
    """A named domain's, or the user's. Validation images stand in for test images that are missing or unlabelled."""
    test, validation = domain.splits == "test", domain.splits == "val"
    if (test | validation).any():
        has_labels = [(domain.labels[part] != UNLABELLED).any() for part in (test, validation)]
        return test if test.any() and has_labels[0] >= has_labels[1] else validation
    if domain.is_users:
        return None
    distinct = np.unique(domain.hashes)
    return np.isin(domain.hashes, distinct[: max(1, len(distinct) // FIFTH)])


def _drawn(domain: Decoded, groups: Groups, must_train: Indices | None) -> Mask:
    """Each group takes the side of one of its images, and each image has a side of its own, one in five being test."""
    tickets = domain.tickets.view(np.uint64)
    order = np.lexsort((tickets, groups))
    numbers, first, place = np.unique(groups[order], return_index=True, return_inverse=True)
    lots = tickets[order][first] % 2**20
    test, members = lots < 2**20 // FIFTH, np.empty_like(groups)
    members[order] = place
    labels = np.zeros_like(groups) if must_train is None else must_train

    def untrained() -> Indices:
        return np.setdiff1d(labels[labels >= 0], labels[~test[members]])

    for label in untrained():
        own = np.unique(members[labels == label])
        if test[own].all():
            test[own[lots[own].argmax()]] = False
    for number in np.argsort(lots)[: len(numbers) * (not test.any())]:  # so few images that none was drawn
        test[number] = True
        if not len(untrained()):
            break
        test[number] = False
    return test[members]


def _groups(domains: list[Decoded]) -> list[Groups]:
    """Over all the domains, since a source can hold copies of the target's images."""
    hashes = np.concatenate([domain.hashes for domain in domains])
    if any(domain.is_users for domain in domains):
        sketches = Sketches(*map(torch.cat, zip(*(domain.sketches() for domain in domains), strict=True)))
        hashes = copy_groups(sketches, hashes)
    return np.split(hashes, np.cumsum([len(domain.labels) for domain in domains])[:-1])


def split_task(
    source: Decoded, target: Decoded, given_test: Decoded | None, transductive: bool, earlier: Indices | None = None
) -> Splits:
    """`earlier` are the hashes of images that an earlier model trained on."""
    tested = given_test or target
    in_source, in_target, *in_given = _groups([source, target, *filter(None, [given_test])])
    in_tested, test = (in_given or [in_target])[0], own_test(tested)
    ours = test is None and not given_test and not transductive
    if ours:
        test = _drawn(target, in_target, None)
    elif test is None or (transductive and not given_test) or (given_test and not tested.is_users):
        test = np.ones(len(tested.labels), bool)
    assert test is not None
    # What a further source labels, or an earlier model has trained on, is never tested.
    spent = np.zeros(len(in_source), bool) if source.origins is None else (source.origins > 0) & (source.labels >= 0)
    seen_source, seen_tested = (np.isin(each.hashes, () if earlier is None else earlier) for each in (source, tested))
    untested = np.isin(in_tested, np.concatenate([in_source[spent], in_tested[seen_tested]]))
    test, held = test & ~untested, (test | np.isin(tested.splits, ("test", "val"))) & ~untested
    source_test = own_test(source)
    source_test = _drawn(source, in_source, source.labels) if source_test is None else source_test
    source_test &= ~np.isin(in_source, in_source[spent])
    if (source_test & ~seen_source).any():
        source_test &= ~seen_source

    def trains(domain: Decoded, *others: Indices) -> Mask:
        """No exact copy of a test image trains, from either domain."""
        apart = np.isin(domain.splits, ("test", "val")) & domain.is_users
        return ~apart & ~np.isin(domain.hashes, np.concatenate([tested.hashes[held], *others]))

    source_train = trains(source, source.hashes[source_test]) & (source.labels >= 0)
    if ours:
        source_train &= ~np.isin(in_source, in_tested[test])
    target_train = np.ones(len(target.labels), bool) if transductive else trains(target)
    every = np.concatenate([in_source, in_target, *in_given])
    trained = np.concatenate([in_source[source_train], in_target[target_train & (not transductive)]])
    return Splits(
        in_content_order(source, source_train),
        in_content_order(source, source_test & (source.labels >= 0)),
        in_content_order(target, target_train),
        in_content_order(tested, labelled(tested, test)),
        Duplicates(found=len(every) - len(np.unique(every)), across=int(np.isin(in_tested[test], trained).sum())),
    )
