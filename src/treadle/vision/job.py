"""Turns options into a validated `Job`: finds and splits the data, completes the recipe and makes the `Plan`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from treadle.engine.layout import layout_error, layouts
from treadle.engine.plan import PRECISIONS, Plan, divisors
from treadle.errors import DimensionError, InputError, UnsupportedError, join_or
from treadle.vision.data import sources
from treadle.vision.data.catalog import DATASETS, Shape
from treadle.vision.data.dataset import Dataset, ImageSet, TaskName
from treadle.vision.data.lists import corrections
from treadle.vision.data.reading import Reading
from treadle.vision.data.similarity import near_copies
from treadle.vision.data.splits import conflicts, grouped
from treadle.vision.data.splits.identity import with_digests
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.manifest import Manifest
from treadle.vision.data.splits.sampling import NO_FOLD, Indices, assign_folds, strata
from treadle.vision.data.splits.split import Split
from treadle.vision.options import defaults, tasks
from treadle.vision.options.config import Options
from treadle.vision.options.recipe import HELD_OUT_SHARE, LR_SCHEDULES, OPTIMIZERS, OPTIONS, Recipe

FOLDS = 5
_MAX_IMAGES_FOR_FOLDS = 2000
"""Above this, the default is to hold out a tenth: its score is good enough, and the model loses little."""
_MIN_TUNING_UPDATES = 6
"""The fewest updates per fine-tuning epoch. One pass over a few dozen images would barely train the new head."""
_NO_SCORE_FOR_STUDENT = (
    "no images are held out, since the teacher or the starting weights were trained on all of them, as a "
    "cross-validated run is. The student keeps its last weights and gets no score. "
    "For a score, train the teacher with --validation-split 0.2, or evaluate the student on new images"
)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    recipe_name: str
    """The name of the built-in recipe that supplied the defaults."""
    data: Dataset
    plan: Plan
    updates_per_epoch: int
    split: Split
    inherited: Lineage
    """The images that the starting weights or the teacher were trained on or held out, and any unlabelled ones."""
    start_copy: Path | None = None
    """When resuming: the copy of the starting weights in the run directory."""
    unlabelled: ImageSet | None = None
    source_digests: Mapping[str, str] | None = None
    """For a student: digests of its teacher and its unlabelled images. `finalize_job` sets both these fields."""

    @property
    def updates(self) -> int:
        trains = self.recipe.training and not (self.has_probe and self.recipe.tune_depth == 0)
        return self.updates_per_epoch * self.recipe.num_epochs if trains else 0

    @property
    def has_probe(self) -> bool:
        """Whether the run fits a linear probe before it fine-tunes."""
        return _has_probe(self.recipe)

    @property
    def cross_validates(self) -> bool:
        return bool(self.recipe.folds) and self.recipe.validation and self.data.validation is None

    @cached_property
    def folds(self) -> Indices:
        """Each training image's fold. Fold 0 validates fine-tuning, so it prefers images the backbone has not seen."""
        return _assign_folds(self.data.training, self.recipe, self.inherited)

    @property
    def reported_set(self) -> str:
        """The set that gives the run's main score: the test set, unless the dataset comes with a validation set."""
        return "test" if self.data.test and (self.data.validation is None or self.split.holds_out) else "validation"

    @property
    def monitored_set(self) -> str:
        """The set that is scored after each epoch. If it is the test set, no model is selected on it."""
        return "test" if self.data.test and self.data.validation is None and not self.has_probe else "validation"

    @property
    def metric(self) -> str:
        """The name of the score that picks the best model."""
        return tasks.metric_name(self.recipe, self.data)

    @property
    def tune_depth(self) -> float:
        """The fraction of the backbone's layers that train."""
        return 0 if self.recipe.freeze_backbone else self.recipe.tune_depth

    @property
    def precision_name(self) -> str:
        compute, weights = PRECISIONS[self.plan.precision]
        return compute if compute == weights else f"{compute} with {weights} weights"

    @property
    def log_period(self) -> int:
        """Updates between logs. Validation runs only at a log, so picking the best epoch needs a log every epoch."""
        return self._period(max(self.recipe.logs_per_epoch, _min_logs_per_epoch(self.recipe)))

    @property
    def checkpoint_period(self) -> int:
        per_epoch = self.recipe.ckpts_per_epoch
        if self.first_checkpoint and 0 < per_epoch < 1:  # With an offset, no period divides the run evenly.
            return round(min(self.updates_per_epoch / per_epoch, 1e18))
        return self._period(per_epoch)

    def checkpoint_due(self, updates: int) -> bool:
        since = updates - self.first_checkpoint
        regular = since >= 0 and since % self.checkpoint_period == 0
        return self.recipe.ckpts_per_epoch > 0 and (regular or updates == self.updates)

    def execution_length(self, limit: int) -> int:
        """Return the largest `Plan.updates_per_execution`, up to `limit`, that suits the schedule."""
        # Every log, checkpoint and end of an epoch must fall at the end of an execution (a block of updates).
        common = math.gcd(self.log_period, self.checkpoint_period, self.first_checkpoint, self.updates_per_epoch)
        return max(length for length in range(1, limit + 1) if common % length == 0)

    @property
    def first_checkpoint(self) -> int:
        return round(self.recipe.first_ckpt_epoch * self.updates_per_epoch)

    def _period(self, per_epoch: float) -> int:
        """Return the updates between events that occur about `per_epoch` times an epoch, evenly spaced."""
        if per_epoch == 0:
            return self.updates_per_epoch * self.recipe.num_epochs
        epochs = 1 if per_epoch >= 1 else self.recipe.num_epochs
        span = self.updates_per_epoch * epochs
        return span // min(divisors(span), key=lambda count: abs(count - per_epoch * epochs))


def make_job(
    options: Options,
    fastest_precision: Callable[[], str],
    base: str | None = None,
    data: Dataset | None = None,
    has_gpu: Callable[[], bool] = bool,
    past: Lineage | Manifest | None = None,
) -> Job:
    """Make a job from the user's options. Defaults come from the built-in recipe `base`, or one that suits the data.

    `past` is the lineage of the starting weights, or the manifest of the run that is to be resumed.
    """
    data = data or find_data(Recipe.from_options(options))
    if data.task == "single-label" and len(data.class_names) < 2:
        raise InputError(f"there is only the class {data.class_names[0]!r} in {data.description}; training needs two")
    built_in, recipe = _complete_recipe(options, data.shape, fastest_precision, base, has_gpu, data.task)
    tasks.check(recipe, data)
    if isinstance(past, Manifest):
        split, inherited = past.restore_split(data), past.inherited
    else:
        inherited = (past or Lineage()).with_groups(data)
        split = corrections.applied(recipe.corrections, data) if recipe.corrections else Split.from_dataset(data)
        split = split.without_leaks(inherited.seen).without_shared_groups(inherited)
        if "folds" not in options and _should_cross_validate(recipe, split.data, inherited):
            recipe = recipe.model_copy(update={"folds": FOLDS})
        split = _with_validation_set(recipe, split, inherited)
        split = split.subsample(recipe.max_images, recipe.seed) if recipe.max_images else split
    data = corrections.checked(split)
    if recipe.synthetic_data is None and (note := conflicts.describe(split)):
        data = data.with_note(note)
    if recipe.validation and (note := grouped.known_by_name(split.source, inherited)):
        data = data.with_note(f"{note}; if they are other groups, give them other names")
    if recipe.validation and not (data.validation or data.test or recipe.folds):
        note = "no images are held out, since the starting weights were trained on all candidates"
        data = data.with_note(_NO_SCORE_FOR_STUDENT if recipe.teacher else note)
    elif recipe.validation_split and data.validation and not split.holds_out:
        data = data.with_note("the data has a validation set, so --validation-split is not used")
    if recipe.image_size is not None:
        data = replace(data, shape=(recipe.image_size, recipe.image_size, data.shape[2]))
    if recipe.pretrained_weights is None and recipe.shift >= min(data.shape[:2]):
        raise InputError(f"shift={recipe.shift} would move images of {min(data.shape[:2])} pixels out of view")

    images = len(data.training)
    if recipe.folds and recipe.validation and data.validation is None:  # One fold is held out to validate on.
        if data.training.groups is None and (data.training.copy_keys == data.training.digests).all():
            images -= math.ceil(images / recipe.folds)
        elif data.training.groups is None:
            images -= int((_assign_folds(data.training, recipe, inherited) == 0).sum())
        else:
            recipe, folds = _folds_for_groups(data, recipe, inherited, is_requested=bool(options.get("folds")))
            images -= int((folds == 0).sum())
    if "micro-batch-size" not in options and recipe.global_batch_size is None:
        max_micro_batch = images // (recipe.num_replicas * (recipe.gradient_accumulation_count or 1))
        recipe = recipe.model_copy(update={"micro_batch_size": max(min(recipe.micro_batch_size, max_micro_batch), 1)})
    plan = make_plan(recipe)
    if plan.global_batch > images and recipe.training:
        raise DimensionError(
            f"an update takes {plan.global_batch:,} images, but there are {images:,} to train on; "
            "use a smaller batch, or fewer replicas"
        )
    too_few = built_in.startswith(("fine_tune", "transfer")) and images < _MIN_TUNING_UPDATES * plan.global_batch
    if too_few and not {"num-epochs", "weight-updates-per-epoch"} & options.keys():
        recipe = recipe.model_copy(update={"weight_updates_per_epoch": _MIN_TUNING_UPDATES})
    if (per_epoch := recipe.weight_updates_per_epoch) < 0:
        per_epoch = max(images // plan.global_batch, 1)
    return Job(recipe, built_in, data, plan, per_epoch, split, inherited)


def dry_run_recipe(
    options: Options, fastest_precision: Callable[[], str], base: str | None, has_gpu: Callable[[], bool] = bool
) -> tuple[str, Recipe]:
    """Return the built-in recipe's name and the completed recipe for `--dry-run`, which works without the dataset."""
    recipe = Recipe.from_options(options)
    path = None if recipe.synthetic_data else recipe.dataset_path
    shape = sources.peek_shape(path, recipe.reading) if path else None
    default = "cifar10" if recipe.synthetic_data else "imagenet" if recipe.dataset_path else "fashion_mnist"
    shape = shape or DATASETS[recipe.dataset or default].shape
    return _complete_recipe(options, shape, fastest_precision, base, has_gpu, recipe.task or "single-label")


def find_data(recipe: Recipe, reading: Reading | None = None) -> Dataset:
    """Read the recipe's dataset. `reading` replaces the recipe's own, for an earlier run or a trained model."""
    reading = reading or recipe.reading
    if recipe.synthetic_data is not None:
        data = sources.synthetic(recipe.dataset or "cifar10")
        assert data.validation
        # All synthetic images are identical. A fake digest for each set keeps validation from being dropped as a copy.
        training, validation = (
            replace(images, known_digests=np.full(len(images), number, np.uint64))
            for number, images in enumerate((data.training, data.validation))
        )
        data = replace(data, training=training, validation=validation)
        if reading.task not in (None, data.task):
            raise UnsupportedError(f"synthetic data has classes, so it cannot be used for {reading.task}")
        return data.with_note(f"not reading {recipe.dataset_path}") if recipe.dataset_path else data
    if recipe.dataset_path is None and recipe.dataset is None:
        return with_digests(sources.built_in(reading))
    return with_digests(
        sources.find(recipe.dataset_path, recipe.dataset, reading, skip_unreadable=recipe.skip_unreadable)
    )


def ignored_options(recipe: Recipe) -> list[str]:
    """Return the names of the options that are set but have no effect, so that the run can list them."""
    unused = [key for key in recipe.lr_schedule_params.stated() if key not in LR_SCHEDULES[recipe.lr_schedule]]
    if recipe.learning_rate is not None and recipe.lr_schedule_params.initial_learning_rate is not None:
        unused.append("initial_learning_rate")
    ignored = {
        "crop-cover": recipe.crop_cover and recipe.crop_area == 1,
        "validation-split": recipe.validation_split and (recipe.folds or not recipe.validation),
        "patience": recipe.patience and not recipe.validation and not recipe.linear_probe,
        "linear-probe": recipe.linear_probe and not _has_probe(recipe),
        "logs-per-epoch": recipe.logs_per_epoch < _min_logs_per_epoch(recipe),
        "wandb-run-name": recipe.wandb_run_name and not recipe.wandb,
        "wandb-tags": recipe.wandb_tags and not recipe.wandb,
    }
    for name in ("teacher-weight", "teacher-temperature", "teacher-feature-weight", "teacher-reuse"):
        is_unused = not recipe.teacher or (name == "teacher-temperature" and recipe.task == "regression")
        ignored[name] = is_unused and getattr(recipe, name.replace("-", "_")) != OPTIONS[name].default
    return [*recipe.hints, *(f"lr-schedule-params.{key}" for key in unused), *filter(ignored.get, ignored)]


def make_plan(recipe: Recipe) -> Plan:
    replicas, group = recipe.num_replicas, recipe.dbn_replica_group_size
    if replicas % group:
        valid = join_or(divisors(replicas))
        raise DimensionError(f"dbn-replica-group-size={group} does not divide num-replicas={replicas}; use {valid}")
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
    pipelined = recipe.pipeline_splits or (recipe.pipeline_stages or 1) > 1
    if not pipelined and (recipe.recomputation or recipe.device_mapping[1:]):
        raise InputError("recomputation and device-mapping need pipeline-splits or pipeline-stages")
    stages, proportions = recipe.pipeline_stages or len(recipe.pipeline_splits) + 1, recipe.available_memory_proportion
    if len(proportions) not in (0, 1, 2 * stages):
        raise DimensionError(f"available-memory-proportion has {len(proportions)} values; give 1 or {2 * stages}")
    if recipe.auto_loss_scaling and recipe.loss_scaling:
        raise InputError("loss-scaling and auto-loss-scaling set the same thing; give one")
    if recipe.shard == "weights" and _has_probe(recipe):
        raise InputError(
            "shard=weights cannot fit a linear probe, which runs the whole model in each process; "
            "use --shard optimizer, or --linear-probe false"
        )
    dynamic = recipe.auto_loss_scaling or (recipe.loss_scaling is None and recipe.precision.startswith("16."))
    forces_compile = recipe.compile == "auto" and (recipe.compile_only or recipe.mlperf_logging)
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
        compile="on" if forces_compile else recipe.compile,
        splits=recipe.pipeline_splits,
        stages=recipe.pipeline_stages,
        device_mapping=recipe.device_mapping,
        schedule=recipe.pipeline_schedule,
        recompute=recipe.recomputation,
        shard=recipe.shard,
        overlap_copies=recipe.overlap_copies,
        cuda_graphs=recipe.cuda_graphs,
    )


def plans_by_processes(plan: Plan) -> dict[int, Plan]:
    """Return the plan to run for each valid number of processes.

    A one-replica plan splits its micro-batch over the processes. They share batch statistics, so the result is equal.
    """
    if plan.replicas == plan.stage_count == 1:
        size = plan.micro_batch
        return {n: replace(plan, micro_batch=size // n, replicas=n, norm_group=n) for n in divisors(size)}
    return dict.fromkeys(layouts(plan, plan.stage_count), plan)


def for_processes(job: Job, processes: int) -> Job:
    if processes not in (plans := plans_by_processes(job.plan)):
        raise layout_error(job.plan, job.plan.stage_count, processes, plans)
    return replace(job, plan=plans[processes])


def _min_logs_per_epoch(recipe: Recipe) -> int:
    return int(recipe.validation and bool(_has_probe(recipe) or recipe.patience))


def _has_probe(recipe: Recipe) -> bool:
    return recipe.linear_probe and recipe.training and recipe.synthetic_data is None


def _should_cross_validate(recipe: Recipe, data: Dataset, inherited: Lineage) -> bool:
    few = data.validation is None and len(data.training) <= _MAX_IMAGES_FOR_FOLDS
    split_is_fixed = recipe.validation_split or _inherits_split(data, inherited)
    return few and _has_probe(recipe) and recipe.validation and not split_is_fixed


def _assign_folds(images: ImageSet, recipe: Recipe, inherited: Lineage) -> Indices:
    rank = np.where(inherited.in_backbone(images), 1, -inherited.in_head(images).astype(int))
    if images.groups is not None:
        return grouped.Units(images).folds(recipe.folds or FOLDS, recipe.seed, rank)
    return assign_folds(strata(images.labels), images.copy_keys, recipe.folds or FOLDS, recipe.seed, rank)


def _folds_for_groups(
    data: Dataset, recipe: Recipe, inherited: Lineage, *, is_requested: bool
) -> tuple[Recipe, Indices]:
    """Return the recipe, with fewer folds if there are too few groups for the default, and each image's fold."""
    folds = _assign_folds(data.training, recipe, inherited)
    if (count := len(np.unique(folds[folds != NO_FOLD]))) == recipe.folds:
        return recipe, folds
    if count < 2:
        raise _too_few_groups(data)
    if is_requested:
        raise InputError(f"folds={recipe.folds}, but only {count} groups can be held out; use --folds {count}")
    return _folds_for_groups(data, recipe.model_copy(update={"folds": count}), inherited, is_requested=False)


def _too_few_groups(data: Dataset) -> InputError:
    return InputError(
        f"too few of the {len(data.group_names):,} groups can be held out, since training needs one of each class; "
        "add groups, pass --validation false, or split by image with --group-column none and no --group-pattern"
    )


def _inherits_split(data: Dataset, inherited: Lineage) -> bool:
    return bool(np.isin(data.training.digests, inherited.held_out).any())


def _with_validation_set(recipe: Recipe, split: Split, inherited: Lineage) -> Split:
    """Hold out validation images, unless the data has some or its test set is enough."""
    if not recipe.validation:
        return split.without_validation()
    data, selects_model = split.data, recipe.tune_depth > 0 if _has_probe(recipe) else recipe.patience
    # A test set is enough, unless the run must pick its best epoch or the user asks for a validation split.
    wanted = data.test is None or selects_model or recipe.validation_split or _inherits_split(data, inherited)
    if not recipe.folds and (data.validation or not wanted):
        return split
    split = _with_near_copies(split)
    if recipe.folds:
        return split
    fraction = recipe.validation_split or HELD_OUT_SHARE
    seen = split.source.training.digests[inherited.covers(split.source.training)]
    split = split.hold_out(fraction, recipe.seed, seen, inherited.held_out)
    if not (split.holds_out or data.test or len(inherited.seen)):
        if data.training.groups is not None:
            raise _too_few_groups(data)
        raise InputError("every class has only one distinct image, so none can be held out; pass --validation false")
    return split


def _with_near_copies(split: Split) -> Split:
    """Find the near copies among the training images, which are about to be split."""
    source = replace(split.source, training=near_copies.with_keys(split.source, split.source.training))
    keys = source.training.copy_keys
    if (copies := np.isin(keys, keys[keys != source.training.digests])).any():
        source = source.with_note(f"{copies.sum():,} images have near copies, which stay on their side of every split")
    return replace(split, source=source)


def _complete_recipe(
    options: Options,
    shape: Shape,
    fastest_precision: Callable[[], str],
    base: str | None,
    has_gpu: Callable[[], bool],
    task: TaskName,
) -> tuple[str, Recipe]:
    name, recipe = defaults.complete(options, shape, base, has_gpu, task)
    _check_teacher(recipe)
    if recipe.folds and not _has_probe(recipe):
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
