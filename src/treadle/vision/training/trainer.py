"""Builds the engine's `Trainer` for a job, from its network, loss, optimizer and learning-rate schedule."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch.optim.lr_scheduler import LambdaLR

from treadle.engine.core import Score
from treadle.engine.pipelining import LayerCost
from treadle.engine.trainer import Trainer
from treadle.vision.distillation.loss import DistillationLoss, on_labels
from treadle.vision.distillation.program import ProjectingProgram
from treadle.vision.distillation.teacher import Teacher
from treadle.vision.job import Job
from treadle.vision.networks.network import Network
from treadle.vision.scoring import class_weights
from treadle.vision.training import losses, optimizers
from treadle.vision.training.lr_schedule import learning_rate

# The most updates in one `Execution`, which bounds its buffered losses. The epoch loop's timer usually ends it sooner.
_MAX_EXECUTION = 10_000


def build_trainer(job: Job, network: Network, teacher: Teacher | None = None) -> Trainer:
    """With a `teacher`, the trainer takes `TaughtBatches`."""
    network.freeze(job.tune_depth)
    program, head = network.program, {id(weight) for weight in network.head}
    if teacher and teacher.feature_width:
        program = ProjectingProgram(network, teacher.feature_width, job.recipe.seed)
        head |= set(map(id, program.projection.values()))
    weights = [weight for weight in program.weights().values() if weight.requires_grad]
    optimizer = optimizers.build(
        job,
        [w for w in weights if id(w) not in head],
        [w for w in weights if id(w) in head],
        outputs_last=network.suffix == ".keras",
    )
    # The EMA must see every update, and is updated only when the trainer yields, so yield after each one.
    limit = 1 if job.recipe.weight_averaging else _MAX_EXECUTION
    plan = replace(job.plan, updates_per_execution=job.execution_length(limit))
    loss, metrics = _objective(job, network, distils=teacher is not None)
    return Trainer(
        program,
        loss,
        optimizer,
        replace(plan, prefetch=0) if teacher else plan,  # `TaughtBatches` reads ahead itself.
        scheduler=LambdaLR(optimizer, lambda update: learning_rate(job, update)),
        metrics=metrics,
    )


def _objective(job: Job, network: Network, *, distils: bool) -> tuple[Score, Mapping[str, Score]]:
    """Return the loss and the training metrics."""
    recipe, loss, outputs = job.recipe, losses.for_task(network.task), len(job.data.class_names)
    balance = class_weights.for_training(recipe.class_weights, job.data)
    of_labels = partial(
        loss.mixed if distils else loss.of_batch, smoothing=recipe.label_smoothing or 0.0, balance=balance
    )
    if not distils:
        return of_labels, loss.metrics
    settings = recipe.teacher_weight, recipe.teacher_temperature, recipe.teacher_feature_weight
    metrics = {name: partial(on_labels, metric, outputs) for name, metric in loss.metrics.items()}
    return DistillationLoss(job.data.task, outputs, of_labels, *settings).per_image, metrics


def survey(job: Job, network: Network) -> list[LayerCost]:
    size = job.plan.micro_batch
    targets = network.task.encode(job.data.training.labels[:1]).repeat(size, 0)
    batch = torch.zeros(size, *network.card.shape, dtype=torch.uint8), torch.from_numpy(targets)
    return build_trainer(job, network).survey(batch)
