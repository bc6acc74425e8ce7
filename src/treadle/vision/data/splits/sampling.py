"""Samples and folds in which every stratum, such as a class, is represented. They follow the images' content."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
UNSCORED = -1
"""The fold of an image that every model trains on."""


def uniform(digests: NDArray[np.uint64], seed: int, purpose: str) -> NDArray[np.float64]:
    """Return a number from 0 to 1 for each image, which depends on no other image. The mixing is SplitMix64's."""
    x = digests ^ np.random.SeedSequence([seed, *purpose.encode()]).generate_state(1, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(11)) / 2**53


def balanced_order(strata: Indices, digests: NDArray[np.uint64], seed: int) -> Indices:
    """Return all indices, in an order that takes one of each stratum in turn. Any prefix is a balanced sample."""
    order = np.argsort(uniform(digests, seed, "sample"), kind="stable")
    return order[np.argsort(_ranks(strata[order]), kind="stable")]


def folds_of(
    strata: Indices, digests: NDArray[np.uint64], count: int, seed: int, rank: Indices | None = None
) -> Indices:
    """Return each image's fold. Copies share one. The only image of a stratum is needed for training, and has none.

    Of each stratum, the images of the lowest `rank` go to the first folds.
    """
    _, first, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    distinct, ranks = strata[first], np.zeros(len(first)) if rank is None else rank[first]
    order = np.lexsort((uniform(digests[first], seed, "folds"), ranks, distinct))
    order = order[np.bincount(distinct)[distinct[order]] > 1]
    folds, dealt = np.full(len(first), UNSCORED), np.arange(len(order)) % count
    folds[order] = dealt[np.lexsort((dealt, distinct[order]))]
    return folds[copy_of]


def _ranks(strata: Indices) -> Indices:
    """Return how many earlier entries have the same stratum."""
    order = np.argsort(strata, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    return ranks
