"""Finds the images that every one of several models may be scored on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision import evaluation, provenance
from treadle.vision.data.dataset import Dataset, ImageSet
from treadle.vision.data.similarity import near_copies
from treadle.vision.evaluation import EvalSet
from treadle.vision.inference.predictor import Predictor
from treadle.vision.options.config import Options
from treadle.vision.run_files.directory import FoldOutputs


def select(predictors: Sequence[Predictor], given: Options, split: str | None) -> list[EvalSet]:
    """Return the same images and labels for each model, with its own fold outputs if it was cross-validated.

    They are the held-out images of the first model that has any, less those that another model was trained on.
    """
    source, found = _first_held_out(predictors, given, split)
    data, images = found.data, found.images
    if found.split not in data.sets:  # Another model may have trained on a near copy of one of these training images.
        data = replace(data, training=near_copies.with_keys(data, data.training))
    shared, all_folds = np.ones(len(images), bool), list[FoldOutputs | None]()
    for predictor in predictors:
        if predictor is source:
            all_folds.append(found.folds)
            continue
        usable, folds, data = _usable(predictor, data, images)
        if not usable.all():
            data = data.with_note(f"not scoring {(~usable).sum():,} images that {predictor.path} may have trained on")
        shared &= usable
        all_folds.append(folds)
    if not shared.any():
        raise InputError(
            f"the models have no held-out image in common in {data.description}; give new images with --dataset-path, "
            "or train them with the same --seed and --validation-split or --folds"
        )
    images = images.select(shared)
    return [replace(found, data=data, images=images, folds=x and x.for_images(images.digests)) for x in all_folds]


def _first_held_out(predictors: Sequence[Predictor], given: Options, split: str | None) -> tuple[Predictor, EvalSet]:
    errors = []
    for predictor in predictors:
        try:
            return predictor, evaluation.select_images(predictor, given, split)
        except InputError as error:  # An export knows no dataset, and a run's may have moved.
            errors.append(error)
    raise errors[0]


def _usable(
    predictor: Predictor, data: Dataset, images: ImageSet
) -> tuple[NDArray[np.bool_], FoldOutputs | None, Dataset]:
    """Return which images the model may be scored on, its fold outputs if those cover more, and `data` with notes."""
    if (lineage := provenance.model_lineage(predictor.path, predictor.card.model_dump(), data)) is None:
        note = f"{predictor.path} does not record its training images, so its score may include some of them"
        return np.ones(len(images), bool), None, data.with_note(note)
    covers = lineage.with_groups(data).covers  # Given whole sets, so that it finds near copies of training images.
    covered = np.concatenate([each.digests[covers(each)] for each in data.sets.values()])
    unseen, folds = ~np.isin(images.digests, covered), evaluation.fold_outputs(predictor.path, lineage)
    if folds and (in_folds := np.isin(images.digests, folds.digests)).sum() > unseen.sum():
        return in_folds, folds, data.with_note(f"the score of {predictor.path} is that of its cross-validation")
    return unseen, None, data
