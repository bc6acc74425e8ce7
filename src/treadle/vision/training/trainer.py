"""Builds the engine's `Trainer` for a job, from its network, loss, optimizer and learning-rate schedule."""

from dataclasses import replace
from functools import partial

import torch
from torch.optim.lr_scheduler import LambdaLR

from treadle.engine.pipelining import LayerCost
from treadle.engine.trainer import Trainer
from treadle.vision.job import Job
from treadle.vision.networks.network import Network
from treadle.vision.scoring import class_weights
from treadle.vision.training import losses, optimizers
from treadle.vision.training.lr_schedule import learning_rate

# The most updates in one `Execution`, which bounds its buffered losses. The epoch loop's timer usually ends it sooner.
_MAX_EXECUTION = 10_000


def build_trainer(job: Job, network: Network) -> Trainer:
    network.freeze(job.tune_depth)
    head = {id(weight) for weight in network.head}
    weights = [weight for weight in network.program.weights().values() if weight.requires_grad]
    optimizer = optimizers.build(
        job,
        [w for w in weights if id(w) not in head],
        [w for w in weights if id(w) in head],
        outputs_last=network.suffix == ".keras",
    )
    # The EMA must see every update, and is updated only when the trainer yields, so yield after each one.
    limit = 1 if job.recipe.weight_averaging else _MAX_EXECUTION
    loss, balance = losses.for_task(network.task), class_weights.for_training(job.recipe.class_weights, job.data)
    return Trainer(
        network.program,
        partial(loss.of_batch, smoothing=job.recipe.label_smoothing or 0.0, balance=balance),
        optimizer,
        replace(job.plan, updates_per_execution=job.execution_length(limit)),
        scheduler=LambdaLR(optimizer, lambda update: learning_rate(job, update)),
        metrics=loss.metrics,
    )


def survey(job: Job, network: Network) -> list[LayerCost]:
    size = job.plan.micro_batch
    targets = network.task.encode(job.data.training.labels[:1]).repeat(size, 0)
    batch = torch.zeros(size, *network.card.shape, dtype=torch.uint8), torch.from_numpy(targets)
    return build_trainer(job, network).survey(batch)
