"""A job's trainer: the loss, the optimizer and the schedule around its network."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.optim.lr_scheduler import LambdaLR

from treadle.engine.trainer import Trainer
from treadle.vision.job import Job
from treadle.vision.networks.network import Network
from treadle.vision.training import optimizers
from treadle.vision.training.lr_schedule import learning_rate

if TYPE_CHECKING:
    from treadle.engine.pipelining import LayerCost

# This bounds the outfeed. `pacing.py` ends most executions sooner.
_MAX_EXECUTION = 10_000


def build_trainer(job: Job, network: Network) -> Trainer:
    network.freeze(job.depth)
    head = {id(weight) for weight in network.head}
    weights = [weight for weight in network.program.weights().values() if weight.requires_grad]
    stepper = optimizers.build(job, [w for w in weights if id(w) not in head], [w for w in weights if id(w) in head])
    # The average of the weights is taken between executions.
    limit = 1 if job.recipe.weight_averaging else _MAX_EXECUTION
    return Trainer(
        network.program,
        partial(network.task.loss, smoothing=job.recipe.label_smoothing or 0.0),
        stepper,
        replace(job.plan, updates_per_execution=job.execution_length(limit)),
        scheduler=LambdaLR(stepper, lambda update: learning_rate(job, update)),
        metrics=network.task.metrics,
    )


def survey(job: Job, network: Network) -> "list[LayerCost]":
    size = job.plan.micro_batch
    batch = torch.zeros(size, *network.card.shape, dtype=torch.uint8), torch.zeros(size, dtype=torch.int64)
    return build_trainer(job, network).survey(batch)


def is_finite(network: Network) -> bool:
    return all(torch.stack([tensor.isfinite().all().cpu() for tensor in network.tensors().values()]).tolist())
