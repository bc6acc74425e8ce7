"""Finds the images that a trained model is to be scored on, and scores it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle import files
from treadle.errors import InputError
from treadle.vision.data import sources
from treadle.vision.data.dataset import Dataset, Images
from treadle.vision.job import find_data
from treadle.vision.lineage import Digests, Lineage
from treadle.vision.recipe import Recipe
from treadle.vision.run_directory import RunDirectory

if TYPE_CHECKING:
    from treadle.vision.inference import Predictor


class Found(NamedTuple):
    data: Dataset
    """Its validation set is scored or, if there is none, all its images."""
    outputs: NDArray[np.float32] | None = None
    """Those of a cross-validation. The run's model has been fitted on all images, and cannot be asked."""


def find(model: Path, named: str | os.PathLike[str] | None, *, skip_unreadable: bool) -> Found:
    """Return the data that is named, or else the run's own, split as it was."""
    if named:
        return Found(sources.find(files.absolute(os.fspath(named)), None, skip_unreadable=skip_unreadable))
    run = RunDirectory(model if model.is_dir() else model.parent)
    if not run.config_file.exists():
        raise InputError(f"{model} is not in a run directory; name the images with --dataset-path")
    recipe = Recipe.from_options(run.saved_options() | ({"skip-unreadable": True} if skip_unreadable else {}))
    data, lineage = find_data(recipe), Lineage.of(run.path)
    if data.validation is None:
        if not recipe.validation:
            raise InputError(f"the run in {run.path} has trained on all its images; name others with --dataset-path")
        if recipe.folds:
            return _cross_validated(run, data, lineage)
        data = data.hold_out(recipe.validation_split, recipe.seed)
        # Another split would hold out images that it has seen.
        if not run.trained_on(data.limited(recipe.max_images, recipe.seed) if recipe.max_images else data):
            raise InputError(
                f"the images are no longer those of the run in {run.path}; name others with --dataset-path"
            )
    if data.validation and len(lineage.inherited):
        if (seen := np.isin(_digests(data.validation), lineage.inherited)).all():
            raise InputError(
                f"the run in {run.path} has seen all its validation images; name others with --dataset-path"
            )
        data = replace(data, validation=data.validation.select(~seen))
    return Found(data)


def score(predictor: "Predictor", found: Found, report: Path | None, title: str) -> dict[str, Any]:
    from treadle.vision.report import Page

    with predictor.scored(*found) as (scores, reader):
        result = {f"validation_{name}": value for name, value in scores.summary().items()}
        result["skipped_images"] = len(found.data.skipped)
        if report:
            Page(predictor.card, result, scores, reader).write(report, title)
    return result | {"by_class": scores.by_class(predictor.card.class_names)}


def _cross_validated(run: RunDirectory, data: Dataset, lineage: Lineage) -> Found:
    places = {digest: place for place, digest in enumerate(lineage.held_out.tolist())}
    rows = np.array([places.get(digest, -1) for digest in _digests(data.training).tolist()])
    if not (rows >= 0).any():
        cause = "has no held-out scores for these images" if run.finished else "has not finished its cross-validation"
        raise InputError(f"the run in {run.path} {cause}; name other images with --dataset-path")
    data = replace(data, validation=data.training.select(rows >= 0))
    note = "each image is scored by a model that the run trained without it; the final head has seen them all"
    return Found(data.noting(note), lineage.outputs[rows[rows >= 0]])


def _digests(images: Images) -> Digests:
    from treadle.vision.data.decoders import Decoders
    from treadle.vision.data.identity import digests

    with Decoders() as threads:
        return digests(images, threads)
