"""`Split`: assigns images to training, validation and test by digest, so that no image or duplicate is in two sets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from treadle.vision.data.dataset import SETS, Dataset, Digests, ImageSet
from treadle.vision.data.splits import grouped
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.sampling import balanced_order, strata, uniform

USES = (
    *SETS,
    "copy of a training image",
    "copy of a validation image",
    "trained on by the starting weights",
    "not in the sample",
    "validation is off",
    "same group as a training image",
    "same group as a validation image",
    "same group as a training image of the starting weights",
    "dropped by the corrections",
)
"""What a run does with an image. Manifests store indices into this tuple, so only append to it."""
TRAIN, VALIDATION, TEST, _COPY_OF_TRAINING, _COPY_OF_VALIDATION, _SEEN, _UNSAMPLED, _UNUSED = range(8)
_GROUP_OF_TRAINING, _GROUP_OF_VALIDATION, _GROUP_SEEN, DROPPED = range(8, len(USES))
_MIN_SCORED = 100
_REASONS = {
    _COPY_OF_TRAINING: "they are copies of training images",
    _COPY_OF_VALIDATION: "they are copies of validation images",
    _SEEN: "the starting weights were trained on them",
    _UNSAMPLED: "the run uses only a sample of the dataset",
    _GROUP_OF_TRAINING: "their groups also have training images",
    _GROUP_OF_VALIDATION: "their groups also have validation images",
    _GROUP_SEEN: "the starting weights were trained on their groups",
}


@dataclass(frozen=True)
class Split:
    source: Dataset
    """The dataset as its reader returned it, with any corrections that the user has accepted."""
    uses: Mapping[str, NDArray[np.uint8]]
    """For each set of `source`, each image's index into `USES`."""

    @classmethod
    def from_dataset(cls, source: Dataset) -> "Split":
        return cls(source, {name: np.full(len(x), SETS.index(name), np.uint8) for name, x in source.sets.items()})

    def without_leaks(self, seen: Digests) -> "Split":
        """Drop held-out images that are also in training or in `seen`, and test images that are also in validation."""
        split = self
        for use in (VALIDATION, TEST):
            split = split._reassign(use, _COPY_OF_TRAINING, self.digests(TRAIN))._reassign(use, _SEEN, seen)
        return split._reassign(TEST, _COPY_OF_VALIDATION, split.digests(VALIDATION))

    def without_shared_groups(self, inherited: Lineage) -> "Split":
        """Drop held-out images whose group is in training or `inherited`, and likewise test for validation."""
        uses = {name: each.copy() for name, each in self.uses.items()}

        def drop(name: str, digests: Digests, use: int) -> None:
            if images := self.source.sets.get(name):
                uses[name][(uses[name] == SETS.index(name)) & grouped.related(self.source, images, digests)] = use

        for name in ("validation", "test"):
            drop(name, self.digests(TRAIN), _GROUP_OF_TRAINING)
            if images := self.source.sets.get(name):
                uses[name][(uses[name] == SETS.index(name)) & inherited.covers(images)] = _GROUP_SEEN
        drop("test", Split(self.source, uses).digests(VALIDATION), _GROUP_OF_VALIDATION)
        return Split(self.source, uses)

    def without_validation(self) -> "Split":
        uses = {n: np.where(np.isin(u, (TRAIN, DROPPED)), u, np.uint8(_UNUSED)) for n, u in self.uses.items()}
        return Split(self.source, uses)

    def hold_out(self, share: float, seed: int, seen: Digests, kept: Digests) -> "Split":
        """Move to validation the training images in `kept`, and about `share` of the rest, but none in `seen`.

        Each image is assigned independently of the others, except that every class gets at least one training and one
        validation image if it can. With groups, whole groups are chosen to come near `share` of each class.
        """
        if (training := self.source.training.select(self.uses["train"] == TRAIN)).groups is not None:
            unseen = ~np.isin(training.digests, seen) & ~grouped.related(self.source, training, seen)
            held = grouped.Units(training).hold_out(share, seed, unseen, np.isin(training.digests, kept))
            return self.with_validation_mask(held)
        labels, keys = strata(training.labels), training.copy_keys
        is_seen, is_kept = (np.isin(keys, keys[np.isin(training.digests, digests)]) for digests in (seen, kept))
        uniforms, eligible = uniform(keys, seed, "split"), ~is_seen
        held, order = eligible & ((uniforms < share) | is_kept), np.argsort(uniforms)

        def first_per_absent_class(rows: NDArray[np.int64], present: NDArray[np.bool_]) -> NDArray[np.bool_]:
            rows = rows[~np.isin(labels[rows], labels[present])]
            return np.isin(keys, keys[rows[np.unique(labels[rows], return_index=True)[1]]])

        held |= first_per_absent_class(order[eligible[order]], held)
        held &= ~first_per_absent_class(order[::-1], ~held)
        return self.with_validation_mask(held)

    def with_validation_mask(self, held: NDArray[np.bool_]) -> "Split":
        """`held` has an entry for each image that is in training so far."""
        uses = self.uses["train"].copy()
        uses[np.flatnonzero(uses == TRAIN)[held]] = VALIDATION
        return Split(self.source, {**self.uses, "train": uses})

    def subsample(self, count: int, seed: int) -> "Split":
        """Keep `count` class-balanced training images, and `count // 4` (at least `_MIN_SCORED`) of each other set."""
        count, uses = max(count, 2 * len(self.source.class_names)), {n: u.copy() for n, u in self.uses.items()}
        for name, images in self.source.sets.items():
            rows = np.flatnonzero(uses[name] == TRAIN)
            uses[name][rows[balanced_order(strata(images.labels[rows]), images.digests[rows], seed)[count:]]] = (
                _UNSAMPLED
            )
            for use in (VALIDATION, TEST):
                rows = np.flatnonzero(uses[name] == use)
                order = np.argsort(uniform(images.digests[rows], seed, "sample"))
                uses[name][rows[order[max(count // 4, _MIN_SCORED) :]]] = _UNSAMPLED
        return Split(self.source, uses)

    def digests(self, use: int) -> Digests:
        return np.concatenate([images.digests[self.uses[name] == use] for name, images in self.source.sets.items()])

    @property
    def holds_out(self) -> bool:
        """Whether the validation images are taken from the training set."""
        return bool((self.uses["train"] == VALIDATION).any())

    @cached_property
    def data(self) -> Dataset:
        """The dataset with this split applied, and with notes on the images that it leaves out."""
        source, notes, places = self.source, [], dict(self.source.places)
        for name, uses in self.uses.items():
            for use, count in enumerate(np.bincount(uses).tolist()):
                if count and use in _REASONS:
                    notes.append(f"{count:,} images of {source.location(name)} are left out, since {_REASONS[use]}")
        if self.holds_out:
            places["validation"] = f"the held-out part of {source.location('train')}"
        training = self._subset("train", TRAIN)
        assert training
        validation = self._subset("train" if self.holds_out else "validation", VALIDATION)
        data = replace(source, training=training.for_training(), validation=validation, test=self._subset("test", TEST))
        return replace(data, notes=(*source.notes, *notes), places=places)

    def _subset(self, name: str, use: int) -> ImageSet | None:
        if name not in self.uses or not (chosen := self.uses[name] == use).any():
            return None
        return self.source.sets[name] if chosen.all() else self.source.sets[name].select(chosen)

    def _reassign(self, use: int, new_use: int, digests: Digests) -> "Split":
        uses = {name: each.copy() for name, each in self.uses.items()}
        for name, images in self.source.sets.items():
            if len(rows := np.flatnonzero(uses[name] == use)):
                uses[name][rows[np.isin(images.digests[rows], digests)]] = new_use
        return Split(self.source, uses)
