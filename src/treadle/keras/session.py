"""Builds the engine objects (program, objective, loop and updater) that run a Keras model with a plan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np
import torch
from keras import tree
from keras.src.backend import compute_output_spec
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.loop import Loop
from treadle.engine.optim import Updater
from treadle.engine.plan import Plan
from treadle.errors import UnsupportedError
from treadle.keras import precision
from treadle.keras.data import Batch
from treadle.keras.objective import KerasObjective
from treadle.keras.program import KerasProgram
from treadle.keras.update import make_updater


class Setup(NamedTuple):
    plan: Plan
    stages: Sequence[int] = ()
    """The pipeline stage of each call in the graph. If empty, the plan's splits decide."""


class Session:
    """One model's engine objects. `Runner` reuses a session, and its compiled step, until `fingerprint` changes."""

    def __init__(self, model: keras.Model, setup: Setup, previous: "Session | None") -> None:
        self._model = model
        plan = precision.apply_plan_precision(model, setup.plan)
        if model.run_eagerly or (model.jit_compile and plan.compile == "auto"):
            plan = replace(plan, compile="off" if model.run_eagerly else "on")
        self._program = KerasProgram(model, stages=setup.stages, for_fit=True)
        if self._program.rnn_states and plan.replicas > 1:
            raise UnsupportedError("a stateful RNN needs replicas=1: it carries a single state from batch to batch")
        self.objective = KerasObjective(model, self._program, hardware.dtypes(plan.precision).data)
        self.loop = Loop(self._program, self.objective, plan, None)
        if previous is not None:
            self.loop.train_state.micro_steps = previous.loop.train_state.micro_steps  # So that no RNG key is reused.

    @cached_property
    def updater(self) -> Updater:
        return make_updater(self._model.optimizer, self._program, self.loop.plan, self.loop.compiler)


def fingerprint(model: keras.Model, setup: Setup) -> object:
    """Return a value that changes when the model is recompiled, layers are added or rebuilt, or the seed is set."""
    optimizer = getattr(model, "optimizer", None)
    parts = [model._loss_tracker, optimizer, *model._flatten_layers(), *model.weights, *model.metrics_variables]
    scale = getattr(optimizer, "loss_scale_factor", None)
    # Compare by `id`, and keep each object alive so that a new object cannot reuse its `id`.
    return setup, [(id(part), part) for part in parts], scale, model.run_eagerly, torch.initial_seed()


def build_variables(model: keras.Model, batch: Batch, *, scored: bool) -> None:
    """Create any missing variables: the model's and, if `scored`, those of the metrics and the optimizer."""
    x, (y, sample_weight) = tree.map_structure(_to_keras_tensor, batch)
    if scored:
        model._symbolic_build(data_batch=(x, y, sample_weight))
    elif not all(layer.built for layer in model._flatten_layers()):
        compute_output_spec(model, x, training=False)
        model._post_build()


def _to_keras_tensor(leaf: Any) -> Any:
    if not isinstance(leaf, (Tensor, np.ndarray)):
        return leaf
    dtype = keras.backend.standardize_dtype(leaf.dtype)
    return keras.KerasTensor(tuple(leaf.shape), keras.config.floatx() if keras.backend.is_float_dtype(dtype) else dtype)
