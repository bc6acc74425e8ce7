"""Turns options into a job: the data is found, the recipe completed, and all of it checked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from treadle.engine.layout import layout_error, layouts
from treadle.engine.plan import Plan, divisors
from treadle.errors import DimensionError, InputError, either
from treadle.vision.data import sources
from treadle.vision.data.catalog import DATASETS, Shape
from treadle.vision.data.dataset import Dataset
from treadle.vision.data.splits.identity import identified
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.manifest import Manifest
from treadle.vision.data.splits.sampling import Indices, folds_of
from treadle.vision.data.splits.split import Split
from treadle.vision.options import defaults
from treadle.vision.options.recipe import HELD_OUT_SHARE, LR_SCHEDULES, OPTIMIZERS, Recipe

FOLDS = 5
_MOST_CROSS_VALIDATED = 2000
"""With more images, a tenth held out is enough for a score, and costs the model little."""
_LEAST_TUNING_UPDATES = 6
"""In an epoch. One pass over a few dozen photographs would leave the new head close to guessing."""


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    built_in: str
    """The name of the recipe that filled in what the user left open."""
    data: Dataset
    plan: Plan
    updates_per_epoch: int
    split: Split
    inherited: Lineage
    """Of the starting weights."""
    start: Path | None = None
    """A resumed run's own copy of the starting weights."""

    @property
    def updates(self) -> int:
        trains = self.recipe.training and not (self.phased and self.recipe.tune_depth == 0)
        return self.updates_per_epoch * self.recipe.num_epochs if trains else 0

    @property
    def phased(self) -> bool:
        """Whether a linear probe comes first."""
        return _is_phased(self.recipe)

    @property
    def cross_validates(self) -> bool:
        return bool(self.recipe.folds) and self.recipe.validation and self.data.validation is None

    @cached_property
    def folds(self) -> Indices:
        """Of each training image. The first judges fine-tuning, so it gets those that no backbone has trained on."""
        labels, digests = self.data.training.labels, self.data.training.digests
        rank = np.isin(digests, self.inherited.backbone).astype(int) - np.isin(digests, self.inherited.head)
        return folds_of(labels, digests, self.recipe.folds or FOLDS, self.recipe.seed, rank)

    @property
    def reported(self) -> str:
        """The set whose scores are the run's. A test set is, unless the data has a validation set too."""
        return "test" if self.data.test and (self.data.validation is None or self.split.holds_out) else "validation"

    @property
    def monitored(self) -> str:
        """The set that is scored after each epoch. Nothing is chosen on a test set."""
        return "test" if self.data.test and self.data.validation is None and not self.phased else "validation"

    @property
    def depth(self) -> float:
        """The share of the backbone that trains."""
        return 0 if self.recipe.freeze_backbone else self.recipe.tune_depth

    @property
    def log_period(self) -> int:
        """Validation goes with the logs, so a run whose model depends on it logs every epoch at least."""
        return self._period(max(self.recipe.logs_per_epoch, _least_logs(self.recipe)))

    @property
    def checkpoint_period(self) -> int:
        per_epoch = self.recipe.ckpts_per_epoch
        if self.first_checkpoint and 0 < per_epoch < 1:  # Then no spacing is even, so none is sought.
            return round(min(self.updates_per_epoch / per_epoch, 1e18))
        return self._period(per_epoch)

    def checkpoint_due(self, updates: int) -> bool:
        since = updates - self.first_checkpoint
        regular = since >= 0 and since % self.checkpoint_period == 0
        return self.recipe.ckpts_per_epoch > 0 and (regular or updates == self.updates)

    def execution_length(self, limit: int) -> int:
        """Return the longest execution, up to `limit`, that ends wherever a log, checkpoint or epoch does."""
        common = math.gcd(self.log_period, self.checkpoint_period, self.first_checkpoint, self.updates_per_epoch)
        return max(length for length in range(1, limit + 1) if common % length == 0)

    @property
    def first_checkpoint(self) -> int:
        return round(self.recipe.first_ckpt_epoch * self.updates_per_epoch)

    def _period(self, per_epoch: float) -> int:
        """Return the updates between events. Their number snaps to the nearest that spaces them evenly."""
        if per_epoch == 0:
            return self.updates_per_epoch * self.recipe.num_epochs
        epochs = 1 if per_epoch >= 1 else self.recipe.num_epochs
        span = self.updates_per_epoch * epochs
        return span // min(divisors(span), key=lambda count: abs(count - per_epoch * epochs))


def prepare(
    options: Mapping[str, Any],
    fastest_precision: Callable[[], str],
    base: str | None = None,
    data: Dataset | None = None,
    has_gpu: Callable[[], bool] = bool,
    past: Lineage | Manifest | None = None,
) -> Job:
    """Complete the user's options from the built-in recipe `base`, or from the one that suits the data.

    `past` is the lineage of the starting weights, or the manifest of the run that is to be resumed.
    """
    data = data or find_data(Recipe.from_options(options))
    if len(data.class_names) < 2:
        raise InputError(f"there is only the class {data.class_names[0]!r} in {data.description}; training needs two")
    built_in, recipe = _complete(options, data.shape, fastest_precision, base, has_gpu)
    if isinstance(past, Manifest):
        split, inherited = past.split_of(data), past.inherited
    else:
        split = Split.as_given(data).without_leaks((inherited := past or Lineage()).seen)
        if "folds" not in options and _suits_folds(recipe, split.data, inherited):
            recipe = recipe.model_copy(update={"folds": FOLDS})
        split = _held_out(recipe, split, inherited)
        split = split.limited(recipe.max_images, recipe.seed) if recipe.max_images else split
    data = split.data
    if recipe.validation and not (data.validation or data.test or recipe.folds):
        data = data.noting("the starting weights have seen every image that could be held out, so none is")
    elif recipe.validation_split and data.validation and not split.holds_out:
        data = data.noting("there is a validation set, so validation-split is not used")
    if recipe.image_size is not None:
        data = replace(data, shape=(recipe.image_size, recipe.image_size, data.shape[2]))
    if recipe.pretrained_weights is None and recipe.shift >= min(data.shape[:2]):
        raise InputError(f"shift={recipe.shift} would move images of {min(data.shape[:2])} pixels out of view")

    images = len(data.training)
    if recipe.folds and recipe.validation and data.validation is None:  # One fold judges the fine-tuning.
        images -= math.ceil(images / recipe.folds)
    if "micro-batch-size" not in options and recipe.global_batch_size is None:
        most = images // (recipe.num_replicas * (recipe.gradient_accumulation_count or 1))
        recipe = recipe.model_copy(update={"micro_batch_size": max(min(recipe.micro_batch_size, most), 1)})
    plan = plan_of(recipe)
    if plan.global_batch > images and recipe.training:
        raise DimensionError(
            f"an update takes {plan.global_batch:,} images, but there are {images:,} to train on; "
            "use a smaller batch, or fewer replicas"
        )
    too_few = built_in.startswith(("fine_tune", "transfer")) and images < _LEAST_TUNING_UPDATES * plan.global_batch
    if too_few and not {"num-epochs", "weight-updates-per-epoch"} & options.keys():
        recipe = recipe.model_copy(update={"weight_updates_per_epoch": _LEAST_TUNING_UPDATES})
    if (per_epoch := recipe.weight_updates_per_epoch) < 0:
        per_epoch = max(images // plan.global_batch, 1)
    return Job(recipe, built_in, data, plan, per_epoch, split, inherited)


def preview(
    options: Mapping[str, Any],
    fastest_precision: Callable[[], str],
    base: str | None,
    has_gpu: Callable[[], bool] = bool,
) -> tuple[str, Recipe]:
    """Return the recipe for `--dry-run`, which reads no images and also works where the data is not."""
    given = Recipe.from_options(options)
    shape = sources.peek_shape(given.dataset_path) if given.dataset_path and not given.synthetic_data else None
    default = "cifar10" if given.synthetic_data else "imagenet" if given.dataset_path else "fashion_mnist"
    return _complete(options, shape or DATASETS[given.dataset or default].shape, fastest_precision, base, has_gpu)


def find_data(given: Recipe, *, checks: bool = True) -> Dataset:
    if given.synthetic_data is not None:
        data = sources.synthetic(given.dataset or "cifar10")
        assert data.validation
        # They are all one image, but their score is of no interest.
        training, validation = (
            replace(images, known_digests=np.full(len(images), number, np.uint64))
            for number, images in enumerate((data.training, data.validation))
        )
        data = replace(data, training=training, validation=validation)
        return data.noting(f"{given.dataset_path} is not read") if given.dataset_path else data
    if given.dataset_path is None and given.dataset is None:
        return identified(sources.built_in())
    found = sources.find(given.dataset_path, given.dataset, skip_unreadable=given.skip_unreadable, checks=checks)
    return identified(found)


def without_effect(recipe: Recipe) -> list[str]:
    """Return what was given and changes nothing, for the run to say so."""
    unused = [key for key in recipe.lr_schedule_params.stated() if key not in LR_SCHEDULES[recipe.lr_schedule]]
    if recipe.learning_rate is not None and recipe.lr_schedule_params.initial_learning_rate is not None:
        unused.append("initial_learning_rate")
    idle = {
        "crop-cover": recipe.crop_cover and recipe.crop_area == 1,
        "validation-split": recipe.validation_split and (recipe.folds or not recipe.validation),
        "patience": recipe.patience and not recipe.validation and not recipe.linear_probe,
        "linear-probe": recipe.linear_probe and not _is_phased(recipe),
        "logs-per-epoch": recipe.logs_per_epoch < _least_logs(recipe),
        "wandb-run-name": recipe.wandb_run_name and not recipe.wandb,
        "wandb-tags": recipe.wandb_tags and not recipe.wandb,
    }
    return [*recipe.hints, *(f"lr-schedule-params.{key}" for key in unused), *filter(idle.get, idle)]


def plan_of(recipe: Recipe) -> Plan:
    replicas, group = recipe.num_replicas, recipe.dbn_replica_group_size
    if replicas % group:
        raise DimensionError(
            f"dbn-replica-group-size={group} does not divide num-replicas={replicas}; use {either(divisors(replicas))}"
        )
    accumulation = recipe.gradient_accumulation_count or 1
    if recipe.global_batch_size is not None:
        if recipe.gradient_accumulation_count is not None:
            raise InputError("global-batch-size and gradient-accumulation-count set the same thing; give one")
        micro_step = recipe.micro_batch_size * replicas
        accumulation = round(recipe.global_batch_size / micro_step)
        if accumulation == 0:
            raise DimensionError(
                f"global-batch-size={recipe.global_batch_size} is less than the {micro_step:,} images of one "
                "micro-step; raise it, or lower micro-batch-size or num-replicas"
            )
    if not (recipe.pipeline_splits or (recipe.pipeline_stages or 1) > 1) and (
        recipe.recomputation or recipe.device_mapping[1:]
    ):
        raise InputError("recomputation and device-mapping need pipeline-splits or pipeline-stages")
    stages, proportions = recipe.pipeline_stages or len(recipe.pipeline_splits) + 1, recipe.available_memory_proportion
    if len(proportions) not in (0, 1, 2 * stages):
        raise DimensionError(f"available-memory-proportion has {len(proportions)} values; give 1 or {2 * stages}")
    if recipe.auto_loss_scaling and recipe.loss_scaling:
        raise InputError("loss-scaling and auto-loss-scaling set the same thing; give one")
    dynamic = recipe.auto_loss_scaling or (recipe.loss_scaling is None and recipe.precision.startswith("16."))
    warms_up = recipe.compile == "auto" and (recipe.compile_only or recipe.mlperf_logging)
    return Plan(
        recipe.micro_batch_size,
        accumulation=accumulation,
        replicas=replicas,
        norm_group=group,
        precision=recipe.precision,
        loss_scale="dynamic" if dynamic else recipe.loss_scaling or None,
        stochastic_rounding=recipe.stochastic_rounding != "OFF" and recipe.precision == "16.16",
        check_numerics=recipe.fp_exceptions,
        seed=recipe.seed,
        compile="on" if warms_up else recipe.compile,
        splits=recipe.pipeline_splits,
        stages=recipe.pipeline_stages,
        device_mapping=recipe.device_mapping,
        schedule=recipe.pipeline_schedule,
        recompute=recipe.recomputation,
        overlap_copies=recipe.overlap_copies,
        cuda_graphs=recipe.cuda_graphs,
    )


def plans_by_processes(plan: Plan) -> dict[int, Plan]:
    """Return what to run on each number of processes that fits.

    A lone replica is cut into several that form one norm group, which leaves the result as it is.
    """
    if plan.replicas == plan.stage_count == 1:
        size = plan.micro_batch
        return {n: replace(plan, micro_batch=size // n, replicas=n, norm_group=n) for n in divisors(size)}
    return dict.fromkeys(layouts(plan, plan.stage_count), plan)


def spread(job: Job, processes: int) -> Job:
    if processes not in (plans := plans_by_processes(job.plan)):
        raise layout_error(job.plan, job.plan.stage_count, processes, plans)
    return replace(job, plan=plans[processes])


def _least_logs(recipe: Recipe) -> int:
    return int(recipe.validation and bool(_is_phased(recipe) or recipe.patience))


def _is_phased(recipe: Recipe) -> bool:
    return recipe.linear_probe and recipe.training and recipe.synthetic_data is None


def _suits_folds(recipe: Recipe, data: Dataset, inherited: Lineage) -> bool:
    few = data.validation is None and len(data.training) <= _MOST_CROSS_VALIDATED
    settled = recipe.validation_split or _inherits_split(data, inherited)
    return few and _is_phased(recipe) and recipe.validation and not settled


def _inherits_split(data: Dataset, inherited: Lineage) -> bool:
    return bool(np.isin(data.training.digests, inherited.held_out).any())


def _held_out(recipe: Recipe, split: Split, inherited: Lineage) -> Split:
    """Beside a test set, a validation set is only made if something is to be chosen on it, or if it is asked for."""
    if not recipe.validation:
        return split.unscored()
    data, chooses = split.data, recipe.tune_depth > 0 if _is_phased(recipe) else recipe.patience
    wanted = data.test is None or chooses or recipe.validation_split or _inherits_split(data, inherited)
    if data.validation or recipe.folds or not wanted:
        return split
    split = split.holding_out(
        recipe.validation_split or HELD_OUT_SHARE, recipe.seed, inherited.seen, inherited.held_out
    )
    if not (split.holds_out or data.test or len(inherited.seen)):
        raise InputError(
            "every class has one image, or copies of one, so none can be held out; pass --validation false"
        )
    return split


def _complete(
    options: Mapping[str, Any],
    shape: Shape,
    fastest_precision: Callable[[], str],
    base: str | None,
    has_gpu: Callable[[], bool],
) -> tuple[str, Recipe]:
    name, recipe = defaults.complete(options, shape, base, has_gpu)
    if recipe.folds and not _is_phased(recipe):
        raise InputError(
            "folds cross-validates a linear probe, and this run has none; add --linear-probe, or leave it out"
        )
    _check_optimizer(recipe)
    if recipe.model_args and ":" not in (recipe.model_name or ""):
        raise InputError("model-args needs --model-name module:function")
    if recipe.standardise_images and (recipe.pixel_mean or recipe.pixel_std):
        raise InputError("standardise-images takes the place of pixel-mean and pixel-std; give one or the other")
    for flag, values in {"pixel-mean": recipe.pixel_mean, "pixel-std": recipe.pixel_std}.items():
        if max(values, default=0) > 1:
            scaled = " ".join(f"{value / 255:.4g}" for value in values)
            raise InputError(f"{flag} has {max(values):g}, but pixels run from 0 to 1 here; over 255, it is {scaled}")
    if not recipe.validation and (recipe.checkpoint_input_dir or not recipe.training):
        raise InputError("with validation=false, neither training=false nor checkpoint-input-dir has anything to do")
    if recipe.sweep and recipe.target_accuracy is None:
        raise InputError("sweep needs --target-accuracy")
    if recipe.precision == "auto":
        recipe = recipe.model_copy(update={"precision": fastest_precision()})
    plan_of(recipe)
    return name, recipe


def _check_optimizer(recipe: Recipe) -> None:
    params, schedule, own = recipe.optimizer_params, recipe.lr_schedule_params, OPTIMIZERS[recipe.optimizer]
    for key in params.stated():
        if key not in own:
            raise InputError(f"optimizer-params has {key}, but {recipe.optimizer} takes {either(own)}")
    if recipe.weight_decay and params.weight_decay not in (None, recipe.weight_decay):
        raise InputError("weight-decay and optimizer-params.weight_decay set the same thing for lars; give one")
    if recipe.lr_schedule == "stepped":
        if not schedule.values or len(schedule.values) - len(schedule.boundaries or ()) not in (0, 1):
            raise InputError(
                "lr-schedule=stepped needs lr-schedule-params such as '{boundaries: [30], values: [1, 0.1]}'"
            )
        if list(schedule.boundaries or ()) != sorted(schedule.boundaries or ()):
            raise InputError(f"lr-schedule-params.boundaries={list(schedule.boundaries or ())} must rise")
        if recipe.learning_rate is not None:
            raise InputError("lr-schedule=stepped takes its rates from lr-schedule-params; leave out learning-rate")
