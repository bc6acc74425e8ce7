"""The learning rate of each update, by the formulas of Graphcore's CNN application."""

import math

from treadle.vision.job import Job

_DEFAULT_RATE_PER_IMAGE = 1e-4
_DEFAULT_WARMUP_FRACTION = 0.2
_DEFAULT_POWER = 2


def learning_rate(job: Job, update: int) -> float:
    """Return the learning rate for a zero-based update index.

    During W updates of warm-up the rate is scaled by (update + 1) / (W + 1). With `warmup_mode="shift"` the decay
    starts after the warm-up, and with "mask" it starts at update 0.
    """
    if job.recipe.lr_staircase:
        update -= update % job.updates_per_epoch
    if (warmup := job.recipe.lr_warmup_params) is None:
        return _decayed(job, update, job.updates)
    epochs = warmup.warmup_epochs
    length = int(job.updates * _DEFAULT_WARMUP_FRACTION if epochs is None else epochs * job.updates_per_epoch)
    delay = length if warmup.warmup_mode == "shift" else 0
    return _decayed(job, max(update - delay, 0), job.updates - delay) * min((update + 1) / (length + 1), 1)


def _decayed(job: Job, update: int, span: float) -> float:
    recipe, params = job.recipe, job.recipe.lr_schedule_params
    if recipe.lr_schedule == "stepped" and params.values:
        steps = zip(params.boundaries or (), params.values, strict=False)
        return next((rate for epoch, rate in steps if update <= int(epoch * job.updates_per_epoch)), params.values[-1])

    peak, per_image = recipe.learning_rate, params.initial_learning_rate
    if peak is None:
        peak = (_DEFAULT_RATE_PER_IMAGE if per_image is None else per_image) * job.plan.global_batch
    if params.epochs_to_total_decay is not None:
        span = params.epochs_to_total_decay * job.updates_per_epoch
    if recipe.lr_schedule == "cosine":
        return peak * (1 + math.cos(math.pi * min(update / max(int(span), 1), 1))) / 2
    if recipe.lr_schedule == "polynomial":
        end = peak * (params.end_learning_rate_ratio or 0)
        return (peak - end) * (1 - min(update / max(span, 1), 1)) ** (params.power or _DEFAULT_POWER) + end
    return peak
