"""A job's model and its trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from treadle import files
from treadle.engine import hardware
from treadle.engine.trainer import Trainer
from treadle.keras import lower
from treadle.vision.job import Job
from treadle.vision.models import ModelFactory
from treadle.vision.optimizer import SGDW
from treadle.vision.schedule import learning_rate

import keras  # isort: skip  # After treadle.keras, which reports a wrong backend.

if TYPE_CHECKING:
    from treadle.engine.survey import Layer

# ImageNet's means and standard deviations, by the number of channels.
_PIXEL_MOMENTS = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}
# A GPU is kept busy by queueing many updates. A CPU gains nothing from it, and answers Ctrl-C sooner without.
_MAX_EXECUTION = {"cuda": 32, "cpu": 1}


def build_model(job: Job, dtype: str | None = None) -> keras.Model:
    """Return the network behind a layer that normalises pixels from 0 to 255."""
    means, deviations = _PIXEL_MOMENTS[job.data.shape[2]]
    keras.utils.set_random_seed(job.recipe.seed)
    with _dtype_policy(dtype or str(hardware.dtypes(job.plan.precision).weights).removeprefix("torch.")):
        normalise = keras.layers.Rescaling(
            [1 / (255 * deviation) for deviation in deviations],
            [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)],
            name="normalise",
        )
        return ModelFactory.create_model(
            job.recipe.model_name,
            job.data.shape,
            len(job.data.class_names),
            norm_layer=job.recipe.norm_layer,
            preprocessing=normalise,
        )


def build_trainer(job: Job, model: keras.Model) -> Trainer:
    recipe = job.recipe
    optimizer = SGDW(
        [variable.value for variable in model.trainable_weights],
        lr=1.0,  # The scheduler multiplies it by the real rate.
        momentum=recipe.optimizer_params.momentum,
        decay=recipe.weight_decay,
        l2=recipe.l2_regularization,
    )
    execution = job.execution_length(_MAX_EXECUTION[hardware.default_device().type])
    return Trainer(
        lower(model, logits=True),
        partial(F.cross_entropy, label_smoothing=recipe.label_smoothing or 0.0),
        optimizer,
        replace(job.plan, updates_per_execution=execution),
        scheduler=LambdaLR(optimizer, lambda update: learning_rate(job, update)),
        metrics={"accuracy": _correct},
    )


def survey(job: Job) -> "list[Layer]":
    size = job.plan.micro_batch
    batch = torch.zeros(size, *job.data.shape, dtype=torch.uint8), torch.zeros(size, dtype=torch.int64)
    return build_trainer(job, build_model(job)).survey(batch)


def is_finite(model: keras.Model) -> bool:
    return bool(torch.stack([variable.value.isfinite().all() for variable in model.weights]).all())


def save_model(job: Job, model: keras.Model, path: Path) -> None:
    """Write a float32 model that plain Keras loads."""
    if model.dtype != "float32":
        weights, model = model.get_weights(), build_model(job, "float32")
        model.set_weights(weights)
    with files.replacing(path) as scratch:
        model.save(scratch)


def _correct(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.argmax(-1) == labels


@contextmanager
def _dtype_policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)
