"""Which images train, validate and test. It goes by their content, so no image or copy of it is on two sides."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import SETS, Dataset, Digests, Images
from treadle.vision.data.splits.sampling import balanced_order, uniform

USES = (
    *SETS,
    "copy of a training image",
    "copy of a validation image",
    "trained on by the starting weights",
    "not in the sample",
    "validation is off",
)
"""Runs store places in this table, so it only grows at its end."""
TRAIN, VALIDATION, TEST, _COPY_OF_TRAINING, _COPY_OF_VALIDATION, _SEEN, _UNSAMPLED, _UNWANTED = range(len(USES))
_LEAST_SCORED = 100
_SINCE = {
    _COPY_OF_TRAINING: "they are copies of training images",
    _COPY_OF_VALIDATION: "they are copies of validation images",
    _SEEN: "the starting weights were trained on them",
    _UNSAMPLED: "the run takes a sample",
}


@dataclass(frozen=True)
class Split:
    source: Dataset
    """As it was found."""
    uses: Mapping[str, NDArray[np.uint8]]
    """For each image of each of its sets, a place in `USES`."""

    @classmethod
    def as_given(cls, source: Dataset) -> "Split":
        return cls(source, {name: np.full(len(x), SETS.index(name), np.uint8) for name, x in source.sets.items()})

    def without_leaks(self, seen: Digests) -> "Split":
        """Score no image that is `seen` or trained on, and test on none that is validated on."""
        split = self
        for use in (VALIDATION, TEST):
            split = split._moved(use, _COPY_OF_TRAINING, self.digests(TRAIN))._moved(use, _SEEN, seen)
        return split._moved(TEST, _COPY_OF_VALIDATION, split.digests(VALIDATION))

    def unscored(self) -> "Split":
        return Split(self.source, {n: np.where(u == TRAIN, u, np.uint8(_UNWANTED)) for n, u in self.uses.items()})

    def holding_out(self, share: float, seed: int, seen: Digests, kept: Digests) -> "Split":
        """Move the training images that are in `kept` to validation, and about `share` of those that are not `seen`.

        An image's side does not depend on the others, except that a class keeps one on each side if it can.
        """
        labels, digests = self.source.training.labels, self.source.training.digests
        draws, free = uniform(digests, seed, "split"), ~np.isin(digests, seen)
        held, order = free & ((draws < share) | np.isin(digests, kept)), np.argsort(draws)

        def first_of_each_class(rows: NDArray[np.int64], present: NDArray[np.bool_]) -> NDArray[np.bool_]:
            rows = rows[~np.isin(labels[rows], labels[present])]
            return np.isin(digests, digests[rows[np.unique(labels[rows], return_index=True)[1]]])

        held |= first_of_each_class(order[free[order]], held)
        held &= ~first_of_each_class(order[::-1], ~held)
        return self.validating_on(held)

    def validating_on(self, held: NDArray[np.bool_]) -> "Split":
        """Take a mask over the source's training set."""
        return Split(self.source, {**self.uses, "train": np.where(held, VALIDATION, TRAIN).astype(np.uint8)})

    def limited(self, count: int, seed: int) -> "Split":
        """Keep a balanced sample of `count` training images, and a quarter as many of each other set, at random."""
        count, uses = max(count, 2 * len(self.source.class_names)), {n: u.copy() for n, u in self.uses.items()}
        for name, images in self.source.sets.items():
            rows = np.flatnonzero(uses[name] == TRAIN)
            uses[name][rows[balanced_order(images.labels[rows], images.digests[rows], seed)[count:]]] = _UNSAMPLED
            for use in (VALIDATION, TEST):
                rows = np.flatnonzero(uses[name] == use)
                order = np.argsort(uniform(images.digests[rows], seed, "sample"))
                uses[name][rows[order[max(count // 4, _LEAST_SCORED) :]]] = _UNSAMPLED
        return Split(self.source, uses)

    def digests(self, use: int) -> Digests:
        return np.concatenate([images.digests[self.uses[name] == use] for name, images in self.source.sets.items()])

    @property
    def holds_out(self) -> bool:
        """Whether the validation images are taken from the training set."""
        return bool((self.uses["train"] == VALIDATION).any())

    @cached_property
    def data(self) -> Dataset:
        """The sets as a run uses them."""
        source, notes, places = self.source, [], dict(self.source.places)
        for name, uses in self.uses.items():
            for use, count in enumerate(np.bincount(uses).tolist()):
                if count and use in _SINCE:
                    notes.append(f"{count:,} images of {source.place(name)} are left out, since {_SINCE[use]}")
        if self.holds_out:
            places["validation"] = f"the held-out part of {source.place('train')}"
        training = self._part("train", TRAIN)
        assert training
        return replace(
            source,
            training=training,
            validation=self._part("train" if self.holds_out else "validation", VALIDATION),
            test=self._part("test", TEST),
            notes=(*source.notes, *notes),
            places=places,
        )

    def _part(self, name: str, use: int) -> Images | None:
        if name not in self.uses or not (chosen := self.uses[name] == use).any():
            return None
        return self.source.sets[name] if chosen.all() else self.source.sets[name].select(chosen)

    def _moved(self, use: int, to: int, digests: Digests) -> "Split":
        uses = {name: each.copy() for name, each in self.uses.items()}
        for name, images in self.source.sets.items():
            if len(rows := np.flatnonzero(uses[name] == use)):
                uses[name][rows[np.isin(images.digests[rows], digests)]] = to
        return Split(self.source, uses)
