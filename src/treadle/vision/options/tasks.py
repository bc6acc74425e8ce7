"""The options that depend on the task: which it takes, and how it changes a built-in recipe."""

from collections.abc import Mapping

from treadle.errors import InputError, UnsupportedError, join_or
from treadle.vision.data.dataset import Dataset, TaskName
from treadle.vision.data.names import ClassIndex
from treadle.vision.options import config
from treadle.vision.options.recipe import TASK_METRICS, Recipe

# Pretrained features describe an image's main subject, so these tasks gain more from fine-tuning. Most of the gain
# comes as the rate decays, so the run does not stop early.
_TRANSFER = {"num-epochs": 8, "patience": 8, "learning-rate": 2e-4}
_MULTI_LABEL_SIZE = 280
"""The default backbone's input side. One label among several often refers to a small part of the image."""
_MIN_MULTI_LABEL_CROP = 0.8
# These can change the right answer when it is a size, a count, a position or an angle.
_NOT_FOR_REGRESSION = ("flip", "shift", "crop-area", "crop-cover", "mixup", "label-smoothing")


def adjust_recipe(name: str, base: config.Options, task: TaskName, user: Recipe) -> config.Options:
    """Return the built-in recipe `base` as it suits the task. The recipes are written for single-label data."""
    base = base if name == config.GRAPHCORE else {"class-weights": "auto"} | base
    if task == "single-label":
        return base
    if name in ("transfer", "transfer_gpu"):
        base |= _TRANSFER
        if task == "multi-label" and not (user.weights or user.model_name):
            base["image-size"] = _MULTI_LABEL_SIZE
    if base.pop("centre-crop", None):  # What a label refers to may be anywhere in the image.
        base["resize-mode"] = "squash"
    if task == "regression":
        return {key: value for key, value in base.items() if key not in _NOT_FOR_REGRESSION}
    base.pop("label-smoothing", None)
    return base | {"crop-area": max(base.get("crop-area", 1), _MIN_MULTI_LABEL_CROP)}


def check(recipe: Recipe, data: Dataset) -> None:
    """Refuse the options that have no meaning for the data's task."""
    if recipe.metric not in (None, *TASK_METRICS[data.task]):
        raise UnsupportedError(f"metric={recipe.metric} is not for {data.task}; use {join_or(TASK_METRICS[data.task])}")
    unsupported = {
        "target-accuracy": data.task != "single-label" and recipe.target_accuracy,
        "label-smoothing": data.task == "regression" and recipe.label_smoothing,
        "class-weights": data.task == "regression" and recipe.class_weights not in ("auto", "none"),
    }
    for name in filter(unsupported.get, unsupported):
        raise UnsupportedError(f"{name} has no meaning for {data.task}; leave it out")
    if not isinstance(recipe.class_weights, str):
        weights_by_class(recipe.class_weights, data)


def metric_name(recipe: Recipe, data: Dataset) -> str:
    """Return the score that picks the best model. Errors in different units cannot be averaged, but their R² can."""
    several_targets = data.task == "regression" and len(data.class_names) > 1
    return recipe.metric or ("r2" if several_targets else TASK_METRICS[data.task][0])


def weights_by_class(named: Mapping[str, float], data: Dataset) -> list[float]:
    """Return the weight of each class. One that the user has not named has the weight 1."""
    index_of = ClassIndex(data.class_names)
    weights = {index_of(name, "class-weights"): weight for name, weight in named.items()}
    if len(weights) < len(named):
        raise InputError("class-weights names a class twice")
    return [weights.get(index, 1.0) for index in range(len(data.class_names))]
