"""Finds the images that a trained model may be scored on, and scores it."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import InputError, join_or
from treadle.vision import provenance
from treadle.vision.data.dataset import SETS, Dataset, ImageSet
from treadle.vision.data.splits import grouped
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.inference.predictor import Predictor
from treadle.vision.job import find_data
from treadle.vision.options.config import Options, merge
from treadle.vision.options.recipe import Recipe
from treadle.vision.reporting.report import Page
from treadle.vision.run_files.directory import FoldOutputs, RunDirectory
from treadle.vision.run_files.model_files import is_run, is_runs_model
from treadle.vision.scoring.scores import ScoredSet, Scores


class NothingHeldOut(InputError):
    """The images are there, but the model may have trained on all of them."""


@dataclass(frozen=True)
class EvalSet:
    data: Dataset
    images: ImageSet
    split: str
    description: str
    left_out: int = 0
    """The number of images excluded because the model was trained on them."""
    folds: FoldOutputs | None = None
    """A cross-validated run's outputs. They are scored instead of its model, which has seen every image."""


def select_images(predictor: Predictor, given: Options, split: str | None) -> EvalSet:
    """Select the images to score. `given` has the user's data options. The default is the run's own dataset."""
    given = {name: value for name, value in given.items() if value}
    path, card = given.get("dataset-path"), predictor.card
    if split not in (None, *SETS):
        raise InputError(f"split={split!r} is not valid; use {join_or(SETS)}")
    run = RunDirectory((model := predictor.path).parent)
    if not (path or is_run(run.path)):
        raise InputError(f"{model} is not in a run directory; name the images with --dataset-path")
    recipe = Recipe.from_options(given if path else merge(run.saved_options(), given))
    if not path and recipe.dataset_path and not recipe.dataset and not recipe.dataset_path.exists():
        raise InputError(f"the run's images are no longer in {recipe.dataset_path}; name them with --dataset-path")
    is_alike = not path and card.task != "single-label"  # An older run may have had classes that now raise doubt.
    data = find_data(recipe, None if is_alike else card.reading(recipe.reading))
    if recipe.synthetic_data is not None and data.validation:
        return EvalSet(data, data.validation, "validation", "synthetic data")
    data = provenance.as_corrected(run, data)
    if (lineage := provenance.model_lineage(model, predictor.card.model_dump(), data)) is None:
        data = data.with_note("the model does not record its training images, so the score may include some of them")
    if split == "train":
        return _trained_on(data, lineage)
    lineage = lineage or Lineage()
    if data.group_names and len(lineage.seen) and not (len(lineage.backbone_groups) or len(lineage.head_groups)):
        data = data.with_note("the model records no groups, so it knows only those that have its training images here")
    if note := grouped.known_by_name(data, lineage):
        data = data.with_note(note := f"{note}; if they are other groups, add --group-column none")
    if (eval_set := _held_out(model, data, lineage.with_groups(data), split, is_run_data=not path)) is None:
        if note:
            raise InputError(f"there is no image to score in {data.description}: {note}")
        argv = [
            "treadle",
            "evaluate",
            str(model.absolute()),
            *(["--dataset-path", str(recipe.dataset_path)] if path else []),
        ]
        argv += ["--skip-unreadable"] * ("skip-unreadable" in given)
        if is_runs_model(model) and not run.finished and run.saved_options().get("folds"):
            raise InputError(f"the run in {run.path} has not finished its cross-validation; run `{run.resume_command}`")
        raise NothingHeldOut(
            f"the model may have been trained on all these images of {data.description}; give other images with "
            f"--dataset-path, or score its training images with `{shlex.join(argv)} --split train`"
        )
    return eval_set


def score(predictor: Predictor, eval_set: EvalSet, report: Path | None, title: str) -> tuple[dict[str, Any], Scores]:
    """Return the dict that `--format json` prints, and the scores. Write an HTML report if `report` is given."""
    with predictor.scored(eval_set.data, eval_set.images, eval_set.folds) as (scores, reader):
        scored = ScoredSet(eval_set.split, eval_set.description, scores, reader)
        result = scored.record(predictor.task.score_names, "validation")
        result |= {"split": eval_set.split, "left_out": eval_set.left_out}
        result |= scored.record(predictor.task.score_names, "test") if eval_set.split == "test" else {}
        result["skipped_images"] = len(eval_set.data.skipped)
        if report:
            Page(predictor.card, result, [scored], heat_maps=predictor.backend.heat_maps).write(report, title)
    return result | {"by_class": scores.by_class()}, scores


def _trained_on(data: Dataset, lineage: Lineage | None) -> EvalSet:
    images = data.training
    if lineage and len(lineage.seen):
        images = images.select(np.isin(images.digests, lineage.seen))
    if not images:
        raise InputError(f"the model was trained on none of the images in {data.location('train')}; leave out --split")
    return EvalSet(data, images, "train", f"{data.location('train')} that the model was trained on")


def _held_out(model: Path, data: Dataset, lineage: Lineage, split: str | None, *, is_run_data: bool) -> EvalSet | None:
    name = split or ("test" if data.test and not data.validation else "validation")
    if name == "test" and data.test is None:
        raise InputError(f"there is no test set in {data.description}")
    images = data.sets.get(name, data.training)
    seen, description = np.isin(images.digests, lineage.seen), data.location(name if name in data.sets else "train")
    chosen = ~lineage.covers(images)
    if name in data.sets and is_run_data:
        others = [data.sets[x].digests for x in SETS[: SETS.index(name)] if x in data.sets]
        chosen &= ~grouped.related(data, images, np.concatenate(others))
    if related := np.count_nonzero(~seen & ~chosen):
        data = data.with_note(f"not scoring {related:,} images whose groups the run has used")
    if name == "test" and data.validation:
        is_copy = chosen & np.isin(images.digests, data.validation.digests)
        chosen &= ~is_copy
        if copies := np.count_nonzero(is_copy):
            data = data.with_note(f"not scoring {copies:,} images that are copies of validation images")
    elif name not in data.sets:
        held_out = np.isin(images.digests, lineage.held_out)
        prefers_folds = not held_out.any() and (is_run_data or split or seen.all())
        if prefers_folds and (eval_set := _cross_validated(model, data, lineage)):
            return eval_set
        if held_out.any() and (is_run_data or split):
            new, chosen = np.count_nonzero(chosen & ~held_out), chosen & held_out
            if new:
                data = data.with_note(f"not scoring {new:,} images added since the run; --dataset-path includes them")
        elif split and data.test and not chosen.any():
            raise InputError(f"there is no validation set in {data.description}, only a test set; use --split test")
        description = f"the held-out part of {description}" if seen.any() else description
    if not chosen.any():
        return None
    if count := np.count_nonzero(seen):
        data = data.with_note(f"not scoring {count:,} images that the model was trained on")
    return EvalSet(data, images.select(chosen), name, description, int(count))


def fold_outputs(model: Path, lineage: Lineage) -> FoldOutputs | None:
    """Return the cross-validation of a run's model. It says nothing of an export that was put beside that model."""
    if not is_runs_model(model):
        return None
    folds = RunDirectory(model.parent).read_fold_outputs()
    return folds if len(folds.digests) and np.isin(folds.digests, lineage.seen).all() else None


def _cross_validated(model: Path, data: Dataset, lineage: Lineage) -> EvalSet | None:
    if (
        not (folds := fold_outputs(model, lineage))
        or not (known := np.isin(data.training.digests, folds.digests)).any()
    ):
        return None
    images = data.training.select(known)
    data = data.with_note("these are the run's cross-validation scores, since its final head was fitted on all images")
    if left_out := int(np.isin(data.training.digests[~known], lineage.seen).sum()):
        data = data.with_note(f"not scoring {left_out:,} images that every model of the run was trained on")
    description = f"{data.location('train')}, by cross-validation"
    return EvalSet(data, images, "validation", description, left_out, folds.for_images(images.digests))
