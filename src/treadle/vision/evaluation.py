"""Finds the images that a trained model may be scored on, and scores it."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle import files
from treadle.errors import InputError, either
from treadle.vision import ancestry
from treadle.vision.data.dataset import SETS, Dataset, Images
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.job import find_data
from treadle.vision.options.recipe import Recipe
from treadle.vision.runs.directory import RunDirectory

if TYPE_CHECKING:
    from treadle.vision.inference import Predictor
    from treadle.vision.scoring.scores import Scores


@dataclass(frozen=True)
class Found:
    data: Dataset
    images: Images
    split: str
    place: str
    """Says which images they are."""
    left_out: int = 0
    """Those that the model was trained on."""
    outputs: NDArray[np.float32] | None = None
    """Those of a cross-validation. The run's model has been fitted on all images, and cannot be asked."""


def find(
    predictor: "Predictor", named: str | os.PathLike[str] | None, split: str | None, *, skip_unreadable: bool
) -> Found:
    """Choose from the data that is named, or else from that of the run which has the model's file."""
    if split not in (None, *SETS):
        raise InputError(f"split={split!r} is not valid; use {either(SETS)}")
    run = RunDirectory((model := predictor.path).parent)
    if not (named or run.config_file.exists()):
        raise InputError(f"{model} is not in a run directory; name the images with --dataset-path")
    data_path = named and files.absolute(os.fspath(named))
    options = {"dataset-path": str(data_path)} if named else run.saved_options()
    recipe = Recipe.from_options(options | ({"skip-unreadable": True} if skip_unreadable else {}))
    if not named and recipe.dataset_path and not recipe.dataset and not recipe.dataset_path.exists():
        raise InputError(f"the run's images are no longer in {recipe.dataset_path}; name them with --dataset-path")
    data = find_data(recipe)
    if recipe.synthetic_data is not None and data.validation:
        return Found(data, data.validation, "validation", "synthetic data")
    if (lineage := ancestry.of_model(model, predictor.card.model_dump(), data)) is None:
        data = data.noting("the model has no record of its training images, so any that are here are scored too")
    if split == "train":
        return _trained_on(data, lineage)
    if (found := _held_out(run, data, lineage or Lineage(), split, own=not named)) is None:
        words = ["treadle", "evaluate", str(model.absolute()), *(["--dataset-path", str(data_path)] if named else [])]
        words += ["--skip-unreadable"] * skip_unreadable
        if run.config_file.exists() and not run.finished and run.saved_options().get("folds"):
            raise InputError(f"the run in {run.path} has not finished its cross-validation; run `{run.resume_command}`")
        raise InputError(
            f"the model was or may have been trained on all these images of {data.description}; name others with "
            f"--dataset-path, or score its training images with `{shlex.join(words)} --split train`"
        )
    return found


def score(predictor: "Predictor", found: Found, report: Path | None, title: str) -> tuple[dict[str, Any], "Scores"]:
    """Return the result for `--format json`, too."""
    from treadle.vision.reporting.report import Page
    from treadle.vision.scoring.scores import Scored

    with predictor.scored(found.data, found.images, found.outputs) as (scores, reader):
        scored = Scored(found.split, found.place, scores, reader)
        result = scored.record(predictor.task.score_names, "validation") | {
            "split": found.split,
            "left_out": found.left_out,
        }
        result |= scored.record(predictor.task.score_names, "test") if found.split == "test" else {}
        result["skipped_images"] = len(found.data.skipped)
        if report:
            Page(predictor.card, result, [scored]).write(report, title)
    return result | {"by_class": scores.by_class(predictor.card.class_names)}, scores


def _trained_on(data: Dataset, lineage: Lineage | None) -> Found:
    images = data.training
    if lineage and len(lineage.seen):
        images = images.select(np.isin(images.digests, lineage.seen))
    if not images:
        raise InputError(f"the model was trained on none of the images in {data.place('train')}; leave out --split")
    return Found(data, images, "train", f"{data.place('train')} that the model was trained on")


def _held_out(run: RunDirectory, data: Dataset, lineage: Lineage, split: str | None, *, own: bool) -> Found | None:
    name = split or ("test" if data.test and not data.validation else "validation")
    if name == "test" and data.test is None:
        raise InputError(f"there is no test set in {data.description}")
    images = data.sets.get(name, data.training)
    seen, place = np.isin(images.digests, lineage.seen), data.place(name if name in data.sets else "train")
    chosen = ~seen
    if name == "test" and data.validation:
        chosen &= ~np.isin(images.digests, data.validation.digests)
        if copies := np.count_nonzero(~seen & ~chosen):
            data = data.noting(f"{copies:,} images are left out, since they are copies of validation images")
    elif name not in data.sets:
        held = np.isin(images.digests, lineage.held_out)
        if not held.any() and (own or split or seen.all()) and (found := _cross_validated(run, data, lineage)):
            return found
        if held.any() and (own or split):
            chosen = held
            if new := np.count_nonzero(~seen & ~held):
                data = data.noting(f"{new:,} images that the run did not have are left out; --dataset-path takes them")
        elif split and data.test and not chosen.any():
            raise InputError(f"there is no validation set in {data.description}, only a test set; use --split test")
        place = f"the held-out part of {place}" if seen.any() else place
    if not chosen.any():
        return None
    if count := np.count_nonzero(seen):
        data = data.noting(f"{count:,} images are left out, since the model was trained on them")
    return Found(data, images.select(chosen), name, place, int(count))


def _cross_validated(run: RunDirectory, data: Dataset, lineage: Lineage) -> Found | None:
    digests, outputs = run.read_fold_outputs()
    known = np.isin(data.training.digests, digests)
    if not known.any() or not np.isin(digests, lineage.seen).all():
        return None
    images, order = data.training.select(known), np.argsort(digests)
    rows = order[np.searchsorted(digests[order], images.digests)]
    data = data.noting("each image is scored by a model that the run trained without it; the final head has seen all")
    if left_out := int(np.isin(data.training.digests[~known], lineage.seen).sum()):
        data = data.noting(f"{left_out:,} images are left out, since every model of the run was trained on them")
    return Found(data, images, "validation", f"{data.place('train')}, by cross-validation", left_out, outputs[rows])
