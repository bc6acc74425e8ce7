"""Stratified splits and folds that keep each group whole. Groups that share an image's copies count as one."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import NO_GROUP, Dataset, Digests, ImageSet
from treadle.vision.data.splits.lineage import Lineage, group_hashes
from treadle.vision.data.splits.sampling import NO_FOLD, Indices, strata, uniform

Mask = NDArray[np.bool_]


def related(data: Dataset, images: ImageSet, digests: Digests) -> Mask:
    """Return which of `images` share a group with an image of `data` that has one of `digests`."""
    if images.groups is None:
        return np.zeros(len(images), bool)
    found = [each.groups[np.isin(each.digests, digests)] for each in data.sets.values() if each.groups is not None]
    return np.isin(images.groups, np.concatenate(found)) & (images.groups != NO_GROUP)


def known_by_name(data: Dataset, lineage: Lineage) -> str | None:
    """Describe the groups of `data` that only their names tie to `lineage`. Two datasets may both have a patient 1."""
    named: set[int] = set()
    for images in (each for each in data.sets.values() if each.groups is not None):
        by_name = lineage.covers(images) & ~related(data, images, lineage.seen)
        named.update(group_hashes(images.select(by_name)).tolist())
    if not named:
        return None
    example = min(data.group_names.get(number, "") for number in named)
    return (
        f"{len(named):,} groups, such as {example!r}, are named like ones that the model trained on, so are not scored"
    )


def unit_keys(digests: Digests, groups: Indices) -> NDArray[np.uint64]:
    """Return a key for each image, which it shares with its group, its copies, their groups, and so on."""
    keys, inverse = np.unique(np.where(groups == NO_GROUP, digests, groups.astype(np.uint64)), return_inverse=True)
    order, parents = np.argsort(digests), np.arange(len(keys))
    copies = (np.diff(digests[order]) == 0) & (np.diff(inverse[order]) != 0)

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for pair in zip(inverse[order[:-1][copies]], inverse[order[1:][copies]], strict=True):
        low, high = sorted(map(root, pair))
        parents[high] = low
    while (parents != parents[parents]).any():
        parents = parents[parents]
    return keys[parents[inverse]]


class Units:
    """The indivisible parts of a set of images that has groups."""

    def __init__(self, images: ImageSet) -> None:
        assert images.groups is not None
        self._keys, self._unit_of = np.unique(unit_keys(images.copy_keys, images.groups), return_inverse=True)
        labels, stratum_of = images.labels, strata(images.labels)
        self._sizes, self._totals = np.bincount(self._unit_of), np.bincount(stratum_of).tolist()
        self._counts = self._tally(self._unit_of, stratum_of)
        if labels.ndim == 1:
            self._classes = self._counts
        else:  # Regression has no classes that training must keep.
            rows, columns = np.nonzero(labels if labels.dtype == np.uint8 else labels[:0])
            self._classes = self._tally(self._unit_of[rows], columns)
        self._holders = Counter(label for classes in self._classes for label in classes)

    def hold_out(self, share: float, seed: int, eligible: Mask, kept: Mask) -> Mask:
        """Return about `share` of each stratum, with the images in `kept`, from units that are wholly `eligible`."""
        order = np.argsort(uniform(self._keys, seed, "split"), kind="stable")
        order = order[~self._any(~eligible)[order]]
        return self._take(order, share, order[self._any(kept)[order]].tolist())[self._unit_of]

    def folds(self, count: int, seed: int, rank: Indices) -> Indices:
        """Return each image's fold. Fold 0 prefers a low `rank`, and a class's only unit gets `NO_FOLD`."""
        folds, uniforms, open_folds = (
            np.full(len(self._keys), NO_FOLD),
            uniform(self._keys, seed, "folds"),
            range(count),
        )
        if rank.min() < rank.max():
            ranks = np.full(len(self._keys), rank.min())
            np.maximum.at(ranks, self._unit_of, rank)
            folds[self._take(np.lexsort((uniforms, ranks)), 1 / count, [])], open_folds = 0, range(1, count)
        filled, sizes = [[0] * len(self._totals) for _ in range(count)], [0] * count
        # Largest first, each unit goes to the fold that has least of its strata, much as in StratifiedGroupKFold.
        for unit in np.lexsort((uniforms, -self._sizes)).tolist():
            if folds[unit] == NO_FOLD and len(folds) > 1 and all(self._holders[x] > 1 for x in self._classes[unit]):
                counts = self._counts[unit].items()
                costs = (
                    (sum(n * filled[f][s] / self._totals[s] ** 2 for s, n in counts), sizes[f], f) for f in open_folds
                )
                folds[unit] = fold = min(costs)[2]
                for stratum, number in counts:
                    filled[fold][stratum] += number
                    sizes[fold] += number
        return folds[self._unit_of]

    def _take(self, order: Indices, share: float, first: Iterable[int]) -> Mask:
        """Take `first`, then each unit that brings the strata nearer to `share`, then one for each absent class.

        Every class keeps a unit that is not taken.
        """
        taken, wanted, left = set[int](), [share * total for total in self._totals], self._holders.copy()

        def take(unit: int) -> None:
            if unit not in taken and len(taken) + 1 < len(self._keys) and all(left[x] > 1 for x in self._classes[unit]):
                taken.add(unit)
                left.subtract(self._classes[unit].keys())
                for stratum, number in self._counts[unit].items():
                    wanted[stratum] -= number

        for unit in first:
            take(unit)
        for unit in order.tolist():
            if sum(n * (2 * wanted[s] - n) / self._totals[s] for s, n in self._counts[unit].items()) > 0:
                take(unit)
        for unit in order[np.argsort(self._sizes[order], kind="stable")].tolist():
            if not taken or any(left[label] == self._holders[label] for label in self._classes[unit]):
                take(unit)
        return np.isin(np.arange(len(self._keys)), [*taken])

    def _any(self, mask: Mask) -> Mask:
        return np.bincount(self._unit_of[mask], minlength=len(self._keys)) > 0

    def _tally(self, units: Indices, values: Indices) -> list[dict[int, int]]:
        tallies: list[dict[int, int]] = [{} for _ in self._keys]
        for (unit, value), count in sorted(Counter(zip(units.tolist(), values.tolist(), strict=True)).items()):
            tallies[unit][value] = count
        return tallies
