"""Builds a job's model, then sets the options that depend on it: the recipe, the Hub commit and the time budget."""

import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from treadle.engine import hardware
from treadle.engine.distributed import world_group
from treadle.vision.data import cache
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.distillation import preparation
from treadle.vision.distillation.batches import distinct_updates
from treadle.vision.job import Job
from treadle.vision.networks import loading
from treadle.vision.networks.network import Network
from treadle.vision.options import config, defaults
from treadle.vision.run_files.directory import RunDirectory
from treadle.vision.training import calibrate
from treadle.vision.training.epochs import EpochLoop
from treadle.vision.transfer import time_budget, token_cache

MakeJob = Callable[[config.Options, str | None], Job]
# If a new recipe or the time budget changes one of these options, the model must be rebuilt.
_MODEL_OPTIONS = {"image_size", "centre_crop", "resize_mode", "norm_layer", "model_name", "precision"}
_MAX_EPOCHS_FACTOR = 5


def finalize_job(
    job: Job, options: config.Options, base: str | None, make_job: MakeJob, started: float
) -> tuple[Job, Network]:
    """Return the final job and its model. `make_job` makes a job from options and the name of a built-in recipe."""
    if job.recipe.teacher:
        sources, without_sources = preparation.Sources(job), make_job

        def make_job(options: config.Options, base: str | None) -> Job:
            return sources.added_to(without_sources(options, base), options)

        job = sources.added_to(job, options)
    network, pinned = loading.build_pinned(job)
    options = options | ({"weights": pinned} if pinned and "weights" in options else {})
    job = replace(job, recipe=job.recipe.model_copy(update={"weights": pinned})) if pinned else job

    def rebuilt_if_needed(other: Job) -> tuple[Job, Network]:
        same = job.recipe.model_dump(include=_MODEL_OPTIONS) == other.recipe.model_dump(include=_MODEL_OPTIONS)
        return other, network if same else loading.build(other)

    linear = network.linear_head() is not None
    traits = {"pretrained": network.pretrained, "linear": linear, "batch_norm": network.has_batch_norm}
    best_recipe = base or defaults.for_model(job.recipe, job.recipe_name, job.data.shape, **traits)
    if best_recipe != job.recipe_name:
        job, network = rebuilt_if_needed(make_job(options, best_recipe))
    if "token-cache-mib" not in options and _disk_is_unsuitable(job, network):
        # The choice changes the weights, so it is saved with the options, and a resume keeps it.
        options = options | {"token-cache-mib": token_cache.MAX_MIB_IN_MEMORY}
        job = make_job(options, job.recipe_name)
    if job.recipe.time_limit and not options.keys() >= set(config.PLANNED) and job.recipe.training:
        seconds, user_set = started + job.recipe.time_limit - time.time(), frozenset(options)
        if job.has_probe:
            planned = world_group().from_rank_zero(lambda: time_budget.fit_to_limit(job, network, seconds, user_set))
        else:
            planned = _epochs_for_time_limit(job, seconds, user_set)
        options = options | planned | {"patience": job.recipe.patience}
        job, network = rebuilt_if_needed(make_job(options, job.recipe_name))
    return job, network


def _disk_is_unsuitable(job: Job, network: Network) -> bool:
    """Whether the job would keep tokens on a disk that has no room, or that is slower than recomputing on a GPU."""
    if not (size := token_cache.disk_bytes(job, network, network.card)):
        return False
    if hardware.default_device().type == "cuda":
        return True
    if is_full := not token_cache.has_room(size):
        note = f"fine-tuning is slower, since {cache.folder()} has no room for {size >> 20:,} MiB of tokens"
        network.notes = [*network.notes, note]
    return is_full


def _epochs_for_time_limit(job: Job, seconds: float, user_set: frozenset[str]) -> dict[str, Any]:
    """Choose the epochs, and if one is too long its updates, to fit `seconds`."""
    start, speed = time.perf_counter(), _time_updates(job, min(seconds / 20, 5))
    remaining = 0.93 * seconds - (time.perf_counter() - start) - speed.set_up - 2
    (per_update, per_new_views, _), seconds = world_group().from_rank_zero(lambda: (speed, remaining))
    epoch_overhead = per_update * len(job.data.sets.get(job.monitored_set, ())) / job.plan.global_batch / 2.5 + 0.5
    if job.data.test and job.monitored_set != "test":
        seconds -= per_update * len(job.data.test) / job.plan.global_batch / 2.5
    calibrated_on = min(len(job.data.training), calibrate.MAX_TRAINING_IMAGES) + 2 * len(job.data.validation or ())
    seconds -= min(per_update * calibrated_on / job.plan.global_batch / 2.5, seconds / 4)

    def duration(epochs: int, length: int) -> float:
        updates = epochs * length
        return epochs * epoch_overhead + updates * per_update + distinct_updates(job, updates) * per_new_views

    def most(limit: int, cost: Callable[[int], float]) -> int:
        return max(bisect_right(range(1, limit + 1), seconds, key=cost), 1)

    epochs = job.recipe.num_epochs
    if "num-epochs" not in user_set:
        epochs = most(_MAX_EPOCHS_FACTOR * epochs, lambda count: duration(count, job.updates_per_epoch))
    length = most(job.updates_per_epoch, partial(duration, epochs))
    # Naming the epochs lifts the minimum length that a recipe may have, so any such length is named too.
    is_set = length < job.updates_per_epoch or job.recipe.weight_updates_per_epoch > 0
    named = is_set and "weight-updates-per-epoch" not in user_set
    return {"num-epochs": epochs} | ({"weight-updates-per-epoch": length} if named else {})


class _UpdateSeconds(NamedTuple):
    training: float
    teacher: float
    """What an update takes in addition if its views are new."""
    set_up: float
    """The time to load a teacher and to prepare it, which the real run takes again."""


def _time_updates(job: Job, seconds: float) -> _UpdateSeconds:
    """Train a throwaway model for about `seconds`. It runs eagerly, as compiling only shortens a run."""
    start, times = time.perf_counter(), list[tuple[float, float]]()
    with torch.random.fork_rng(devices=[]), DecodePool(job.recipe.pipeline_num_parallel) as decoders:
        trial = replace(job, plan=replace(job.plan, compile="off"))
        loop = EpochLoop(trial, loading.build(trial), RunDirectory(Path()), decoders)
        loaders, count, set_up = loop.image_loaders(job.data.training, None), 1, 0.0
        while len(times) < 2 or not world_group().any(time.perf_counter() - start > seconds):
            before, teacher_before = time.perf_counter(), loop.teacher.seconds if loop.teacher else 0
            loop.trainer.run(loaders.batches(range(count)))
            teacher = loop.teacher.seconds - teacher_before if loop.teacher else 0
            new_views = min(count, distinct_updates(job, job.updates))
            times.append(((time.perf_counter() - before - teacher) / count, teacher / new_views))
            if loop.teacher and len(times) == 1:
                set_up = time.perf_counter() - start
            count = count * 2 if len(times) > 1 else 1
    return _UpdateSeconds(*times[-1], set_up)
