"""Stratified samples and cross-validation folds. They depend on the images' digests, not on file names or order."""

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import Labels

Indices = NDArray[np.int64]
NO_FOLD = -1
"""The fold number of an image that is in no validation fold, so that every fold's model trains on it."""
_MIN_STRATUM = 10
_MAX_BINS = 10


def strata(labels: Labels) -> Indices:
    """Return a small number for each image. Splits and folds take their share of the images of each number.

    That is the class, or a quantile bin of the first numeric target. With several labels it is the image's rarest
    label, subdivided by the combinations of labels that are common.
    """
    if labels.ndim == 1:
        return labels
    if not len(labels):
        return np.empty(0, np.int64)
    if labels.dtype.kind == "f":
        bins = np.clip(len(labels) // _MIN_STRATUM, 1, _MAX_BINS)
        edges = np.quantile(labels[:, 0], np.arange(1, bins) / bins, method="lower")
        # A value that is an edge gets a bin of its own if it is common, as a grade from 0 to 4 is.
        common = [edge for edge in np.unique(edges) if np.count_nonzero(labels[:, 0] == edge) >= _MIN_STRATUM]
        keys = np.searchsorted(edges, labels[:, 0]) + np.searchsorted(common, labels[:, 0], "right")
    else:
        by_rarity = labels[:, np.argsort(labels.sum(0), kind="stable")]
        rarest = np.where(by_rarity.any(1), by_rarity.argmax(1), labels.shape[1])
        _, combination, counts = np.unique(np.packbits(labels, 1), axis=0, return_inverse=True, return_counts=True)
        keys = rarest * (len(counts) + 1) + np.where(counts[combination] >= _MIN_STRATUM, combination + 1, 0)
    return np.unique(keys, return_inverse=True)[1]


def uniform(digests: NDArray[np.uint64], seed: int, purpose: str) -> NDArray[np.float64]:
    """Return a pseudo-random number in [0, 1) for each image, from its digest alone, with SplitMix64's mixer."""
    x = digests ^ np.random.SeedSequence([seed, *purpose.encode()]).generate_state(1, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(11)) / 2**53


def balanced_order(strata: Indices, digests: NDArray[np.uint64], seed: int) -> Indices:
    """Return a permutation that goes round-robin over the strata (such as classes), so any prefix is balanced."""
    order = np.argsort(uniform(digests, seed, "sample"), kind="stable")
    return order[np.argsort(_rank_in_stratum(strata[order]), kind="stable")]


def assign_folds(
    strata: Indices, digests: NDArray[np.uint64], count: int, seed: int, rank: Indices | None = None
) -> Indices:
    """Assign each image to one of `count` stratified folds. Duplicate images share a fold.

    An image that is alone in its stratum (class) gets `NO_FOLD`, because training needs it. In a stratum, images with
    the lowest `rank` go to the first folds.
    """
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    unique_strata, ranks = strata[first], np.zeros(len(first)) if rank is None else rank[first]
    order = np.lexsort((uniform(digests[first], seed, "folds"), ranks, unique_strata))
    order = order[np.bincount(unique_strata)[unique_strata[order]] > 1]
    folds, round_robin = np.full(len(first), NO_FOLD), np.arange(len(order)) % count
    folds[order] = round_robin[np.lexsort((round_robin, unique_strata[order]))]
    return folds[inverse]


def _rank_in_stratum(strata: Indices) -> Indices:
    """Return, for each entry, the number of earlier entries with the same stratum."""
    order = np.argsort(strata, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    return ranks
