"""Decides what a run is validated on: the data's own set, a held-out share, or folds."""

from dataclasses import replace

import numpy as np

from treadle.errors import InputError
from treadle.vision.data.dataset import Dataset, ImageSet
from treadle.vision.data.similarity import near_copies
from treadle.vision.data.splits import grouped
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.sampling import NO_FOLD, Indices, assign_folds, strata
from treadle.vision.data.splits.split import Split
from treadle.vision.options.recipe import HELD_OUT_SHARE, Recipe

FOLDS = 5
_MAX_IMAGES_FOR_FOLDS = 2000
"""Above this, the default is to hold out a tenth: its score is good enough, and the model loses little."""


def should_cross_validate(recipe: Recipe, data: Dataset, inherited: Lineage) -> bool:
    few = data.validation is None and len(data.training) <= _MAX_IMAGES_FOR_FOLDS
    split_is_fixed = recipe.validation_split or _inherits_split(data, inherited)
    return few and recipe.has_probe and recipe.validation and not split_is_fixed


def folds_of(images: ImageSet, recipe: Recipe, inherited: Lineage) -> Indices:
    rank = np.where(inherited.in_backbone(images), 1, -inherited.in_head(images).astype(int))
    if images.groups is not None:
        return grouped.Units(images).folds(recipe.folds or FOLDS, recipe.seed, rank)
    return assign_folds(strata(images.labels), images.copy_keys, recipe.folds or FOLDS, recipe.seed, rank)


def folds_for_groups(
    data: Dataset, recipe: Recipe, inherited: Lineage, *, is_requested: bool
) -> tuple[Recipe, Indices]:
    """Return the recipe, with fewer folds if there are too few groups for the default, and each image's fold."""
    folds = folds_of(data.training, recipe, inherited)
    if (count := len(np.unique(folds[folds != NO_FOLD]))) == recipe.folds:
        return recipe, folds
    if count < 2:
        raise _too_few_groups(data)
    if is_requested:
        raise InputError(f"folds={recipe.folds}, but only {count} groups can be held out; use --folds {count}")
    return folds_for_groups(data, recipe.model_copy(update={"folds": count}), inherited, is_requested=False)


def with_validation_set(recipe: Recipe, split: Split, inherited: Lineage) -> Split:
    """Hold out validation images, unless the data has some or its test set is enough."""
    if not recipe.validation:
        return split.without_validation()
    data, selects_model = split.data, recipe.tune_depth > 0 if recipe.has_probe else recipe.patience
    # A test set is enough, unless the run must pick its best epoch or the user asks for a validation split.
    wanted = data.test is None or selects_model or recipe.validation_split or _inherits_split(data, inherited)
    if not recipe.folds and (data.validation or not wanted):
        return split
    split = _with_near_copies(split)
    if recipe.folds:
        return split
    fraction = recipe.validation_split or HELD_OUT_SHARE
    seen = split.source.training.digests[inherited.covers(split.source.training)]
    split = split.hold_out(fraction, recipe.seed, seen, inherited.held_out)
    if not (split.holds_out or data.test or len(inherited.seen)):
        if data.training.groups is not None:
            raise _too_few_groups(data)
        raise InputError("every class has only one distinct image, so none can be held out; pass --validation false")
    return split


def _with_near_copies(split: Split) -> Split:
    """Find the near copies among the training images, which are about to be split."""
    source = replace(split.source, training=near_copies.with_keys(split.source, split.source.training))
    keys = source.training.copy_keys
    if (copies := np.isin(keys, keys[keys != source.training.digests])).any():
        source = source.with_note(f"{copies.sum():,} images have near copies, which stay on their side of every split")
    return replace(split, source=source)


def _inherits_split(data: Dataset, inherited: Lineage) -> bool:
    return bool(np.isin(data.training.digests, inherited.held_out).any())


def _too_few_groups(data: Dataset) -> InputError:
    return InputError(
        f"too few of the {len(data.group_names):,} groups can be held out, since training needs one of each class; "
        "add groups, pass --validation false, or split by image with --group-column none and no --group-pattern"
    )
