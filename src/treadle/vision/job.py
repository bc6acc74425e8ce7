"""Turns options into a job: the data is found, the recipe completed, and all of it checked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.engine.layout import layouts, misfit
from treadle.engine.plan import Plan, divisors
from treadle.errors import DimensionError, InputError, either
from treadle.vision import config
from treadle.vision.data import sources
from treadle.vision.data.dataset import SMALL, Dataset
from treadle.vision.data.known import DATASETS, Shape
from treadle.vision.recipe import Recipe


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    built_in: str
    """The name of the recipe that filled in what the user left open."""
    data: Dataset
    plan: Plan
    updates_per_epoch: int

    @property
    def updates(self) -> int:
        return self.updates_per_epoch * self.recipe.num_epochs

    @property
    def log_period(self) -> int:
        return self._period(self.recipe.logs_per_epoch)

    @property
    def checkpoint_period(self) -> int:
        return self._period(self.recipe.ckpts_per_epoch)

    def execution_length(self, limit: int) -> int:
        """Return the longest execution, up to `limit`, that ends wherever a log, checkpoint or epoch does."""
        common = math.gcd(self.log_period, self.checkpoint_period, self.updates_per_epoch)
        return max(length for length in range(1, limit + 1) if common % length == 0)

    def _period(self, per_epoch: float) -> int:
        """Return the updates between events. Their number snaps to the nearest that spaces them evenly."""
        if per_epoch == 0:
            return self.updates
        epochs = 1 if per_epoch >= 1 else self.recipe.num_epochs
        span = self.updates_per_epoch * epochs
        return span // min(divisors(span), key=lambda count: abs(count - per_epoch * epochs))


def prepare(options: Mapping[str, Any], fastest_precision: Callable[[], str]) -> Job:
    """Complete the user's options from the built-in recipe that suits the data."""
    data = _find_data(Recipe.from_options(options))
    built_in, recipe = complete(options, data.shape, fastest_precision)
    if not recipe.validation:
        data = replace(data, validation=None)
    elif data.validation is None:
        data = data.hold_out(recipe.validation_split, recipe.seed)
    if recipe.image_size is not None:
        data = replace(data, shape=(recipe.image_size, recipe.image_size, data.shape[2]))
    if recipe.shift >= min(data.shape[:2]):
        raise InputError(f"shift={recipe.shift} would move images of {min(data.shape[:2])} pixels out of view")

    images = len(data.training)
    if "micro-batch-size" not in options and recipe.global_batch_size is None:
        most = images // (recipe.num_replicas * (recipe.gradient_accumulation_count or 1))
        recipe = recipe.model_copy(update={"micro_batch_size": max(min(recipe.micro_batch_size, most), 1)})
    plan = plan_of(recipe)
    if plan.global_batch > images:
        raise DimensionError(
            f"an update takes {plan.global_batch:,} images, but there are {images:,} to train on; "
            "use a smaller batch, or fewer replicas"
        )
    per_epoch = recipe.weight_updates_per_epoch
    return Job(recipe, built_in, data, plan, images // plan.global_batch if per_epoch < 0 else per_epoch)


def complete(options: Mapping[str, Any], shape: Shape, fastest_precision: Callable[[], str]) -> tuple[str, Recipe]:
    """Return the built-in recipe for images of this shape, by name, and the options laid over it."""
    given = Recipe.from_options(options)
    if given.dataset_path is None and given.synthetic_data is None and given.dataset is None:
        name = "sample"
    elif max(shape[:2]) > SMALL:
        name = "photos"
    else:
        name = "small_grey" if shape[2] == 1 else "small_colour"
    base = config.read(name) | ({"num-epochs": 1} if given.synthetic_data else {})
    if given.global_batch_size is not None:
        share = given.global_batch_size // given.num_replicas
        base["micro-batch-size"] = max(min(base["micro-batch-size"], share), 1)
    recipe = Recipe.from_options(config.stack(base, options))
    if recipe.precision == "auto":
        recipe = recipe.model_copy(update={"precision": fastest_precision()})
    plan_of(recipe)
    return name, recipe


def preview(options: Mapping[str, Any], fastest_precision: Callable[[], str]) -> tuple[str, Recipe]:
    """Return the recipe for `--dry-run`, which reads no images and also works where the data is not."""
    given = Recipe.from_options(options)
    shape = sources.peek_shape(given.dataset_path) if given.dataset_path and not given.synthetic_data else None
    default = "cifar10" if given.synthetic_data else "imagenet"
    return complete(options, shape or DATASETS[given.dataset or default].shape, fastest_precision)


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
    return Plan(
        recipe.micro_batch_size,
        accumulation=accumulation,
        replicas=replicas,
        norm_group=group,
        precision=recipe.precision,
        loss_scale="dynamic" if recipe.precision.startswith("16.") else None,
        seed=recipe.seed,
        compile=recipe.compile,
        splits=recipe.pipeline_splits,
        stages=recipe.pipeline_stages,
        device_mapping=recipe.device_mapping,
        schedule=recipe.pipeline_schedule,
        recompute=recipe.recomputation,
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
        raise misfit(job.plan, job.plan.stage_count, processes, plans)
    return replace(job, plan=plans[processes])


def _find_data(given: Recipe) -> Dataset:
    if given.synthetic_data is not None:
        notes = (f"{given.dataset_path} is not read",) if given.dataset_path else ()
        return replace(sources.synthetic(given.dataset or "cifar10"), notes=notes)
    if given.dataset_path is not None:
        return sources.find(given.dataset_path, given.dataset)
    if given.dataset is not None:
        raise InputError(f"dataset={given.dataset} needs its files; add --dataset-path, or --synthetic-data")
    return sources.sample()
