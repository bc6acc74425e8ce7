"""Samples and folds in which every stratum, such as a class, is represented."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
UNSCORED = -1
"""The fold of an image that every model trains on."""


def balanced_order(strata: Indices, seed: int) -> Indices:
    """Return all indices, in an order that takes one of each stratum in turn. Any prefix is a balanced sample."""
    order = np.random.default_rng([seed, *b"sample"]).permutation(len(strata))
    return order[np.argsort(_ranks(strata[order]), kind="stable")]


def folds_of(strata: Indices, digests: NDArray[np.void], count: int, seed: int) -> Indices:
    """Return each image's fold. Copies share one. The only image of a stratum is needed for training, and has none."""
    _, first, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    distinct = strata[first]
    order = np.random.default_rng([seed, *b"folds"]).permutation(len(first))
    order = order[np.argsort(distinct[order], kind="stable")]
    order = order[np.bincount(distinct)[distinct[order]] > 1]
    folds = np.full(len(first), UNSCORED)
    folds[order] = np.arange(len(order)) % count
    return folds[copy_of]


def _ranks(strata: Indices) -> Indices:
    """Return how many earlier entries have the same stratum."""
    order = np.argsort(strata, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    return ranks
