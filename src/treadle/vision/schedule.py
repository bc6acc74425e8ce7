"""The learning rate of each update, by the formulas of Graphcore's CNN application."""

import math

from treadle.vision.job import Job

_DEFAULT_WARMUP_SHARE = 0.2


def learning_rate(job: Job, update: int) -> float:
    """Return the rate of the update with this index, from 0.

    During W updates of warm-up the rate is scaled by (update + 1) / (W + 1). In `shift` mode the decay
    starts after them, and in `mask` mode it is already under way.
    """
    recipe, params = job.recipe, job.recipe.lr_schedule_params
    rate = recipe.learning_rate
    if rate is None:
        rate = params.initial_learning_rate * job.plan.global_batch

    delay = 0
    if (warmup := recipe.lr_warmup_params) is not None:
        epochs = warmup.warmup_epochs
        length = int(job.updates * _DEFAULT_WARMUP_SHARE if epochs is None else epochs * job.updates_per_epoch)
        rate *= min((update + 1) / (length + 1), 1)
        delay = length if warmup.warmup_mode == "shift" else 0

    if recipe.lr_schedule == "cosine":
        epochs = params.epochs_to_total_decay
        span = max(job.updates - delay if epochs is None else int(epochs * job.updates_per_epoch), 1)
        rate *= (1 + math.cos(math.pi * min(max(update - delay, 0), span) / span)) / 2
    return rate
