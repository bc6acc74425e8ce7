"""Rebuilds the split of an old run (`format-version` 1), which stored no image hashes and held images out by index."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data.dataset import WHITE_16_BIT, Dataset
from treadle.vision.data.splits.split import Split
from treadle.vision.options import config
from treadle.vision.options.recipe import HELD_OUT_SHARE, Recipe
from treadle.vision.run_files.directory import RunDirectory


def is_format_1(run: RunDirectory) -> bool:
    return run.config_file.is_file() and not run.manifest_file.exists() and config.version(run.config_file) == 1


def split_of(run: RunDirectory, data: Dataset) -> Split | None:
    """Return the run's split of `data`, or None if `data` is not the run's images in the run's order."""
    recipe = Recipe.from_options(run.saved_options())
    split = Split.from_dataset(replace(data, white_level=WHITE_16_BIT, to_srgb=False))
    if not recipe.validation:
        split = split.without_validation()
    elif not (data.validation or data.test):
        held = _held_out_mask(data.training.labels, recipe.validation_split or HELD_OUT_SHARE, recipe.seed)
        split = split.with_validation_mask(held)
    records = [run.summary_file, *(folder / "checkpoint.json" for folder in run.checkpoints()[-1:])]
    texts = [path.read_bytes() for path in records if path.exists()]
    fingerprint = split.data.labels_fingerprint().encode()
    if texts and not any(fingerprint in text for text in texts):
        return None
    return split if not split.holds_out or reproduces_logged_loss(run, split.data) is not False else None


def _held_out_mask(labels: NDArray[np.int64], share: float, seed: int) -> NDArray[np.bool_]:
    order = np.random.default_rng([seed, *b"split"]).permutation(len(labels))
    by_class, held = order[np.argsort(labels[order], kind="stable")], np.zeros(len(labels), bool)
    for members in np.split(by_class, np.cumsum(np.bincount(labels))[:-1]):
        held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    return held


def reproduces_logged_loss(run: RunDirectory, data: Dataset) -> bool | None:
    """Return whether the run's model reproduces its logged validation loss on `data`, or None if that cannot be tested.

    The labels' fingerprint is not enough: renaming a file leaves it unchanged, but changes which images are held out.
    """
    from treadle.engine import hardware
    from treadle.vision.inference.predictor import Predictor

    if (recorded := _model_and_logged_loss(run)) is None or (images := data.validation or data.test) is None:
        return None
    (model, loss), recipe = recorded, Recipe.from_options(run.saved_options())
    # Be lenient unless both losses are precise: the run may have used 16 bits, or TF32 convolutions on a GPU.
    tolerance = 1e-4 if recipe.precision in ("32.32", "64.64") and hardware.default_device().type == "cpu" else 2e-2
    try:
        with Predictor(model, trust=False).scored(data, images) as (scores, _):
            return math.isclose(scores.summary()["loss"], loss, rel_tol=tolerance, abs_tol=tolerance / 4)
    except InputError:  # The code that builds the model is missing or untrusted, or `data` has a new class.
        return None


def _model_and_logged_loss(run: RunDirectory) -> tuple[Path, float] | None:
    if run.summary_file.exists() and (model := run.existing_model()):
        loss = json.loads(run.summary_file.read_bytes()).get("validation_loss")
        return None if loss is None else (model, loss)
    logged = [record for record in run.metrics.read() if "validation_loss" in record]
    if logged and (best := run.existing_model(best=True)):
        return best, max(logged, key=lambda r: (r["validation_accuracy"], -r["validation_loss"]))["validation_loss"]
    return None
