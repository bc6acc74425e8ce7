"""Builds a job's model, and settles what depends on it: the built-in recipe, the revision, and the time limit."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from treadle.engine.distributed import world_group
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.job import Job
from treadle.vision.networks import loading
from treadle.vision.networks.network import Network
from treadle.vision.options import config, defaults
from treadle.vision.runs.directory import RunDirectory
from treadle.vision.training.epochs import Training
from treadle.vision.transfer import time_plan

Prepare = Callable[[config.Options, str | None], Job]
# What a built-in recipe or a plan may set, and a model is built from.
_SHAPING = {"image_size", "centre_crop", "resize_mode", "norm_layer", "model_name", "precision"}
_MOST_EPOCHS = 5
"""As a multiple of the recipe's."""


def settle(
    job: Job, options: config.Options, base: str | None, prepare: Prepare, started: float
) -> tuple[Job, Network]:
    """Return the job as it will run and be recorded. `prepare` makes a job of options and a built-in recipe."""
    network, pinned = loading.build_pinned(job)
    options = options | ({"weights": pinned} if pinned and "weights" in options else {})
    job = replace(job, recipe=job.recipe.model_copy(update={"weights": pinned})) if pinned else job

    def changed(other: Job) -> tuple[Job, Network]:
        same = job.recipe.model_dump(include=_SHAPING) == other.recipe.model_dump(include=_SHAPING)
        return other, network if same else loading.build(other)

    traits = {"pretrained": network.pretrained, "linear": bool(network.linear()), "batch_norm": network.has_batch_norm}
    suited = base or defaults.for_model(job.recipe, job.built_in, job.data.shape, **traits)
    if suited != job.built_in:
        job, network = changed(prepare(options, suited))
    if job.recipe.time_limit and not options.keys() >= set(config.PLANNED) and job.recipe.training:
        seconds, stated = started + job.recipe.time_limit - time.time(), frozenset(options)
        if job.phased:
            planned = world_group().from_rank_zero(lambda: time_plan.plan(job, network, seconds, stated))
        else:
            planned = _plan_epochs(job, seconds, stated)
        job, network = changed(prepare(options | planned | {"patience": job.recipe.patience}, job.built_in))
    return job, network


def _plan_epochs(job: Job, seconds: float, stated: frozenset[str]) -> dict[str, Any]:
    """Time a few updates of a spare model, uncompiled, since compiling is only done where it repays its time."""
    start, times = time.perf_counter(), list[float]()
    with torch.random.fork_rng(devices=[]), Decoders(job.recipe.pipeline_num_parallel) as threads:
        trial = replace(job, plan=replace(job.plan, compile="off"))
        training = Training(trial, loading.build(trial), RunDirectory(Path()), threads)
        feed, count = training.pixel_feed(job.data.training, None), 1
        while len(times) < 2 or not world_group().any(time.perf_counter() - start > min(seconds / 20, 5)):
            before = time.perf_counter()
            training.trainer.run(feed.batches(range(count)))
            times.append((time.perf_counter() - before) / count)
            count = count * 2 if len(times) > 1 else 1
    update, seconds = world_group().from_rank_zero(
        lambda: (times[-1], 0.93 * seconds - (time.perf_counter() - start) - 2)
    )
    closing = update * len(job.data.sets.get(job.monitored, ())) / job.plan.global_batch / 2.5 + 0.5
    if job.data.test and job.monitored != "test":
        seconds -= update * len(job.data.test) / job.plan.global_batch / 2.5
    if "num-epochs" in stated:
        epochs = job.recipe.num_epochs
    else:
        epochs = min(
            max(int(seconds / (update * job.updates_per_epoch + closing)), 1), _MOST_EPOCHS * job.recipe.num_epochs
        )
    updates = max(int((seconds / epochs - closing) / update), 1)
    shorter = updates < job.updates_per_epoch and "weight-updates-per-epoch" not in stated
    return {"num-epochs": epochs} | ({"weight-updates-per-epoch": updates} if shorter else {})
