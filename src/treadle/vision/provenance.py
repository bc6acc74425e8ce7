"""Finds the images that a model or a run has trained on (its `Lineage`). Old runs stored none, so theirs is rebuilt."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.vision import legacy_split
from treadle.vision.data.dataset import Dataset
from treadle.vision.data.reading import NO_COLUMN, Reading
from treadle.vision.data.splits.lineage import FIELDS, Lineage, read_card
from treadle.vision.data.splits.manifest import DatasetChanged, Manifest
from treadle.vision.data.splits.split import TRAIN, VALIDATION
from treadle.vision.distillation import preparation
from treadle.vision.job import find_data
from treadle.vision.options.recipe import Recipe
from treadle.vision.run_files.directory import RunDirectory

_FORMAT_1 = Reading("single-label", legacy=True)


def model_lineage(
    model: Path, card: Mapping[str, Any], data: Dataset | None, visited: tuple[Path, ...] = ()
) -> Lineage | None:
    """Return the model's lineage, or None if treadle trained it but its training images cannot be determined.

    An old run's split is also looked for in `data`, in case its dataset has moved. `visited` has the runs already
    followed, to stop a cycle: a run may have been moved to the path of its own starting weights.
    """
    if not card:
        return Lineage()
    if card.get("lineage") is not None:
        return Lineage.from_dict(card["lineage"], model)
    return run_lineage(RunDirectory(model.parent), data, visited)


def run_lineage(run: RunDirectory, data: Dataset | None, visited: tuple[Path, ...] = ()) -> Lineage | None:
    """Return a lineage that covers every image that any model or checkpoint of the run may have trained on."""
    if run.manifest_file.exists():
        return Manifest.read(run.manifest_file).lineage
    if not legacy_split.is_format_1(run) or run.path in visited:
        return None
    recipe, run_data = Recipe.from_options(run.saved_options()), None
    start_lineage = _start_lineage(recipe, data, (*visited, run.path)) or Lineage()
    if recipe.synthetic_data is not None or not recipe.training:
        return start_lineage
    if recipe.dataset_path is None or recipe.dataset_path.exists():
        with suppress(InputError):
            run_data = find_data(recipe, _FORMAT_1)
    for candidate in filter(None, (run_data, data)):
        if split := legacy_split.split_of(run, candidate):
            return start_lineage.extended(backbone=split.digests(TRAIN), held_out=split.digests(VALIDATION))
    if run_data is None:
        return None
    # The dataset has changed. Count all its images as seen, or only the training set if the logged loss reproduces.
    maybe_seen = [run_data.training] if legacy_split.reproduces_logged_loss(run, run_data) else run_data.sets.values()
    return start_lineage.extended(backbone=np.concatenate([images.digests for images in maybe_seen]))


def starting_lineage(recipe: Recipe, data: Dataset) -> Lineage:
    """Return the lineage of the starting weights and the teacher together."""
    lineage = _lineage_or_worst_case(_starting_model(recipe), data)
    if recipe.teacher:
        teachers = _lineage_or_worst_case(preparation.teacher_file(recipe.teacher), data)
        lineage = lineage.extended(**{name: getattr(teachers, name) for name in FIELDS})
    return lineage


def _lineage_or_worst_case(model: Path | None, data: Dataset) -> Lineage:
    """If the model's lineage is unknown and it has a class of `data`, count `data` as seen."""
    card = read_card(model) if model else {}
    if (lineage := model_lineage(model, card, data) if model else Lineage()) is not None:
        return lineage
    related = not set(card.get("class_names", ())).isdisjoint(data.class_names)
    return Lineage().extended(backbone=data.training.digests) if related else Lineage()


def check_unchanged(start: Path, lineage: Lineage, run: RunDirectory) -> None:
    """Raise if the starting weights changed since `lineage` was read, as they do if their own run is still training."""
    stored = read_card(start).get("lineage")
    if stored and not lineage.includes(Lineage.from_dict(stored, start)):
        raise InputError(f"the starting weights changed as this run began; run `{run.resume_command}` to use them")


def reading_of(run: RunDirectory, recipe: Recipe) -> Reading:
    """Return how to read a run's data so that it gets the images and labels that it began with."""
    if not run.manifest_file.exists():
        return _FORMAT_1 if legacy_split.is_format_1(run) else recipe.reading
    if not (manifest := Manifest.read(run.manifest_file)).checks:
        return _FORMAT_1
    return recipe.reading if manifest.task else Reading("single-label", group_column=NO_COLUMN)


def as_corrected(run: RunDirectory, data: Dataset) -> Dataset:
    """Return `data` with the corrections that the user accepted for the run, if it had any."""
    return Manifest.read(run.manifest_file).corrected(data) if run.manifest_file.exists() else data


def manifest_to_resume(run: RunDirectory, data: Dataset) -> Manifest | None:
    """Return the run's manifest, or None if the run was stopped before it wrote one."""
    if run.manifest_file.exists():
        return Manifest.read(run.manifest_file).with_repairs(data, run.damaged_images())
    if not legacy_split.is_format_1(run):
        if run.checkpoints() or run.existing_model() or run.existing_model(best=True):
            raise InputError(f"{run.manifest_file} is missing, so the run's images cannot be checked; restore it")
        return None
    if (split := legacy_split.split_of(run, data)) is None:
        raise DatasetChanged("their number, labels, order or pixels have changed")
    recipe = Recipe.from_options(options := run.saved_options())
    start_lineage = _start_lineage(recipe, data, (run.path,)) or Lineage()
    return replace(Manifest.from_split(split.without_leaks(start_lineage.seen), start_lineage, options), checks=False)


def _start_lineage(recipe: Recipe, data: Dataset | None, visited: tuple[Path, ...]) -> Lineage | None:
    return model_lineage(model, read_card(model), data, visited) if (model := _starting_model(recipe)) else Lineage()


def _starting_model(recipe: Recipe) -> Path | None:
    path = recipe.local_start_model
    return RunDirectory(path).existing_model() if path and path.is_dir() else path
