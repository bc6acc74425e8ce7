"""Checks options against each other: those that conflict are refused, and those with no effect are listed."""

from collections.abc import Callable

from treadle.errors import InputError, UnsupportedError, join_or
from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import TaskName
from treadle.vision.options import defaults
from treadle.vision.options.batch_plan import make_plan
from treadle.vision.options.config import Options
from treadle.vision.options.recipe import LR_SCHEDULES, OPTIMIZERS, OPTIONS, Recipe


def complete_recipe(
    options: Options,
    shape: Shape,
    fastest_precision: Callable[[], str],
    base: str | None,
    has_gpu: Callable[[], bool],
    task: TaskName,
) -> tuple[str, Recipe]:
    name, recipe = defaults.complete(options, shape, base, has_gpu, task)
    _check_teacher(recipe)
    if recipe.folds and not recipe.has_probe:
        raise InputError("folds cross-validates a linear probe, but this run has none; add --linear-probe or drop it")
    _check_optimizer(recipe)
    if recipe.model_args and ":" not in (recipe.model_name or ""):
        raise InputError("model-args needs --model-name module:function")
    if recipe.standardise_images and (recipe.pixel_mean or recipe.pixel_std):
        raise InputError("standardise-images replaces pixel-mean and pixel-std; give one or the other")
    for flag, values in {"pixel-mean": recipe.pixel_mean, "pixel-std": recipe.pixel_std}.items():
        if max(values, default=0) > 1:
            scaled = " ".join(f"{value / 255:.4g}" for value in values)
            raise InputError(f"{flag} has {max(values):g}, but is for pixels from 0 to 1; divide by 255: {scaled}")
    if not recipe.validation and (recipe.checkpoint_input_dir or not recipe.training):
        raise InputError("training=false and checkpoint-input-dir only validate, so they need validation=true")
    if recipe.sweep and recipe.target_accuracy is None:
        raise InputError("sweep needs --target-accuracy")
    if recipe.precision == "auto":
        recipe = recipe.model_copy(
            update={"precision": fastest_precision(), "int16_features": recipe.int16_features is not False}
        )
    make_plan(recipe)
    return name, recipe


def ignored_options(recipe: Recipe) -> list[str]:
    """Return the names of the options that are set but have no effect, so that the run can list them."""
    unused = [key for key in recipe.lr_schedule_params.stated() if key not in LR_SCHEDULES[recipe.lr_schedule]]
    if recipe.learning_rate is not None and recipe.lr_schedule_params.initial_learning_rate is not None:
        unused.append("initial_learning_rate")
    ignored = {
        "crop-cover": recipe.crop_cover and recipe.crop_area == 1,
        "validation-split": recipe.validation_split and (recipe.folds or not recipe.validation),
        "patience": recipe.patience and not recipe.validation and not recipe.linear_probe,
        "linear-probe": recipe.linear_probe and not recipe.has_probe,
        "logs-per-epoch": recipe.logs_per_epoch < min_logs_per_epoch(recipe),
        "wandb-run-name": recipe.wandb_run_name and not recipe.wandb,
        "wandb-tags": recipe.wandb_tags and not recipe.wandb,
    }
    for name in ("teacher-weight", "teacher-temperature", "teacher-feature-weight", "teacher-reuse"):
        is_unused = not recipe.teacher or (name == "teacher-temperature" and recipe.task == "regression")
        ignored[name] = is_unused and getattr(recipe, name.replace("-", "_")) != OPTIONS[name].default
    return [*recipe.hints, *(f"lr-schedule-params.{key}" for key in unused), *filter(ignored.get, ignored)]


def min_logs_per_epoch(recipe: Recipe) -> int:
    return int(recipe.validation and bool(recipe.has_probe or recipe.patience))


def _check_teacher(recipe: Recipe) -> None:
    if recipe.unlabelled and not recipe.teacher:
        raise InputError("unlabelled images need a model to label them; add --teacher RUN")
    unsupported = {
        "linear-probe": recipe.linear_probe,
        "folds": recipe.folds,
        "training=false": not recipe.training,
        "synthetic-data": recipe.synthetic_data,
        "pipeline-splits": recipe.pipeline_splits,
        "pipeline-stages": (recipe.pipeline_stages or 1) > 1,
    }
    for name in filter(unsupported.get, unsupported) if recipe.teacher else ():
        way_out = "add --linear-probe false" if name == "linear-probe" else "leave one of them out"
        raise UnsupportedError(f"teacher cannot be combined with {name}; {way_out}")


def _check_optimizer(recipe: Recipe) -> None:
    params, schedule, accepted = recipe.optimizer_params, recipe.lr_schedule_params, OPTIMIZERS[recipe.optimizer]
    for key in params.stated():
        if key not in accepted:
            raise InputError(f"optimizer-params has {key}, but {recipe.optimizer} takes {join_or(accepted)}")
    if recipe.weight_decay and params.weight_decay not in (None, recipe.weight_decay):
        raise InputError("weight-decay and optimizer-params.weight_decay set the same thing for lars; give one")
    if recipe.lr_schedule == "stepped":
        if not schedule.values or len(schedule.values) - len(schedule.boundaries or ()) not in (0, 1):
            example = "'{boundaries: [30], values: [1, 0.1]}'"
            raise InputError(f"lr-schedule=stepped needs lr-schedule-params such as {example}")
        if list(schedule.boundaries or ()) != sorted(schedule.boundaries or ()):
            raise InputError(f"lr-schedule-params.boundaries={list(schedule.boundaries or ())} must be increasing")
        if recipe.learning_rate is not None:
            raise InputError("lr-schedule=stepped takes its rates from lr-schedule-params; leave out learning-rate")
