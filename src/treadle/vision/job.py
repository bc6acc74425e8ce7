"""Turns options into a validated `Job`: finds and splits the data, completes the recipe and makes the `Plan`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from treadle.engine.layout import layout_error
from treadle.engine.plan import PRECISIONS, Plan, divisors
from treadle.errors import DimensionError, InputError, UnsupportedError
from treadle.vision.data import sources
from treadle.vision.data.catalog import DATASETS
from treadle.vision.data.dataset import Dataset, ImageSet
from treadle.vision.data.lists import corrections
from treadle.vision.data.reading import Reading
from treadle.vision.data.splits import conflicts, grouped
from treadle.vision.data.splits.identity import with_digests
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.manifest import Manifest
from treadle.vision.data.splits.sampling import Indices
from treadle.vision.data.splits.split import Split
from treadle.vision.held_out import FOLDS, folds_for_groups, folds_of, should_cross_validate, with_validation_set
from treadle.vision.options import tasks
from treadle.vision.options.batch_plan import make_plan, plans_by_processes
from treadle.vision.options.checks import complete_recipe, min_logs_per_epoch
from treadle.vision.options.config import Options
from treadle.vision.options.recipe import Recipe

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
        return self.recipe.has_probe

    @property
    def cross_validates(self) -> bool:
        return bool(self.recipe.folds) and self.recipe.validation and self.data.validation is None

    @cached_property
    def folds(self) -> Indices:
        """Each training image's fold. Fold 0 validates fine-tuning, so it prefers images the backbone has not seen."""
        return folds_of(self.data.training, self.recipe, self.inherited)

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
        return self._period(max(self.recipe.logs_per_epoch, min_logs_per_epoch(self.recipe)))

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
    built_in, recipe = complete_recipe(options, data.shape, fastest_precision, base, has_gpu, data.task)
    tasks.check(recipe, data)
    if isinstance(past, Manifest):
        split, inherited = past.restore_split(data), past.inherited
    else:
        inherited = (past or Lineage()).with_groups(data)
        split = corrections.applied(recipe.corrections, data) if recipe.corrections else Split.from_dataset(data)
        split = split.without_leaks(inherited.seen).without_shared_groups(inherited)
        if "folds" not in options and should_cross_validate(recipe, split.data, inherited):
            recipe = recipe.model_copy(update={"folds": FOLDS})
        split = with_validation_set(recipe, split, inherited)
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
            images -= int((folds_of(data.training, recipe, inherited) == 0).sum())
        else:
            recipe, folds = folds_for_groups(data, recipe, inherited, is_requested=bool(options.get("folds")))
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
    return complete_recipe(options, shape, fastest_precision, base, has_gpu, recipe.task or "single-label")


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


def for_processes(job: Job, processes: int) -> Job:
    if processes not in (plans := plans_by_processes(job.plan)):
        raise layout_error(job.plan, job.plan.stage_count, processes, plans)
    return replace(job, plan=plans[processes])
