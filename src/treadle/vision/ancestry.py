"""Finds out what a model or a run has seen, from its own record or, for format 1, from its run and its data."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.vision import format_1
from treadle.vision.data.dataset import Dataset
from treadle.vision.data.splits.lineage import Lineage, card_of
from treadle.vision.data.splits.manifest import Manifest, OtherImages
from treadle.vision.data.splits.split import TRAIN, VALIDATION
from treadle.vision.job import find_data
from treadle.vision.options.recipe import Recipe
from treadle.vision.runs.directory import RunDirectory


def of_model(
    model: Path, card: Mapping[str, Any], data: Dataset | None, later: tuple[Path, ...] = ()
) -> Lineage | None:
    """Return None if treadle has trained the model, and it cannot be told on what. `data` may be its images, moved.

    `later` has the runs that have led here. One of them may now be where its own starting weights were.
    """
    if not card:
        return Lineage()
    if card.get("lineage") is not None:
        return Lineage.decoded(card["lineage"], model)
    return of_run(RunDirectory(model.parent), data, later)


def of_run(run: RunDirectory, data: Dataset | None, later: tuple[Path, ...] = ()) -> Lineage | None:
    """Return a lineage that has all that any model or checkpoint of a run may have seen."""
    if run.manifest_file.exists():
        manifest = Manifest.read(run.manifest_file)
        return manifest.inherited.after(backbone=manifest.seen)
    if not format_1.is_run(run) or run.path in later:
        return None
    recipe, own = Recipe.from_options(run.saved_options()), None
    earlier = _of_start(recipe, data, (*later, run.path)) or Lineage()
    if recipe.synthetic_data is not None or not recipe.training:
        return earlier
    if recipe.dataset_path is None or recipe.dataset_path.exists():
        with suppress(InputError):
            own = find_data(recipe, checks=False)
    for candidate in filter(None, (own, data)):
        if split := format_1.split_of(run, candidate):
            return earlier.after(backbone=split.digests(TRAIN), held_out=split.digests(VALIDATION))
    if own is None:
        return None
    # The dataset has changed, so any image may have been trained on, unless the other sets are still as they were.
    doubtful = [own.training] if format_1.scores_as_recorded(run, own) else own.sets.values()
    return earlier.after(backbone=np.concatenate([images.digests for images in doubtful]))


def inherited(recipe: Recipe, data: Dataset) -> Lineage:
    """Return what a new run's starting weights have seen. With no record, that may be any image of their classes."""
    if (lineage := _of_start(recipe, data, ())) is not None:
        return lineage
    model = _start(recipe)
    related = model and not set(card_of(model).get("class_names", ())).isdisjoint(data.class_names)
    return Lineage().after(backbone=data.training.digests) if related else Lineage()


def check_unchanged(start: Path, lineage: Lineage, run: RunDirectory) -> None:
    """The starting weights may be those of a run that goes on, and has replaced them since their lineage was read."""
    if (stored := card_of(start).get("lineage")) and stored != lineage.encoded():
        raise InputError(
            f"the starting weights have just been replaced; run `{run.resume_command}` to take the new ones"
        )


def reads_with_checks(run: RunDirectory) -> bool:
    return Manifest.read(run.manifest_file).checks if run.manifest_file.exists() else not format_1.is_run(run)


def to_resume(run: RunDirectory, data: Dataset) -> Manifest | None:
    """Return None if the run was stopped before it had begun."""
    if run.manifest_file.exists():
        return Manifest.read(run.manifest_file).with_repairs(data, run.damaged_images())
    if not format_1.is_run(run):
        if run.checkpoints() or run.existing_model() or run.existing_model(best=True):
            raise InputError(f"{run.manifest_file} is missing, so the run's images cannot be checked; restore it")
        return None
    if (split := format_1.split_of(run, data)) is None:
        raise OtherImages("their number, labels, order or pixels have changed")
    recipe = Recipe.from_options(options := run.saved_options())
    earlier = _of_start(recipe, data, (run.path,)) or Lineage()
    return replace(Manifest.of(split.without_leaks(earlier.seen), earlier, options), checks=False)


def _of_start(recipe: Recipe, data: Dataset | None, later: tuple[Path, ...]) -> Lineage | None:
    return of_model(model, card_of(model), data, later) if (model := _start(recipe)) else Lineage()


def _start(recipe: Recipe) -> Path | None:
    path = recipe.earlier_model
    return RunDirectory(path).existing_model() if path and path.is_dir() else path
