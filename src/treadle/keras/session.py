"""A Keras model, a plan, and the engine's parts that run the one by the other."""

from collections.abc import Sequence
from dataclasses import replace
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
    """The stage of each of the graph's calls, where the stages do not come from the plan's splits."""


class Session:
    """It is kept from one call to the next while `fingerprint` stays the same, and so is its compiled step."""

    def __init__(self, model: keras.Model, setup: Setup, earlier: "Session | None") -> None:
        self._model = model
        plan = precision.agree(model, setup.plan)
        if model.run_eagerly or (model.jit_compile and plan.compile == "auto"):
            plan = replace(plan, compile="off" if model.run_eagerly else "on")
        self._program = KerasProgram(model, stages=setup.stages, for_fit=True)
        if self._program.carried_states and plan.replicas > 1:
            raise UnsupportedError("a stateful RNN needs replicas=1: it hands one state from batch to batch")
        self.objective = KerasObjective(model, self._program, hardware.dtypes(plan.precision).data)
        self.loop = Loop(self._program, self.objective, plan, None)
        if earlier is not None:
            self.loop.train_state.micro_steps = earlier.loop.train_state.micro_steps  # No random draw comes twice.
        self._updater: Updater | None = None

    @property
    def updater(self) -> Updater:
        if self._updater is None:
            self._updater = make_updater(self._model.optimizer, self._program, self.loop.plan, self.loop.compiler)
        return self._updater


def fingerprint(model: keras.Model, setup: Setup) -> object:
    """`compile` makes a new loss tracker. Layers may be added or rebuilt, and a seed may be set."""
    optimizer = getattr(model, "optimizer", None)
    parts = [model._loss_tracker, optimizer, *model._flatten_layers(), *model.weights, *model.metrics_variables]
    scale = getattr(optimizer, "loss_scale_factor", None)
    return setup, [_Same(part) for part in parts], scale, model.run_eagerly, torch.initial_seed()


class _Same:
    """Compares by identity, and keeps its object alive so that no other can take its place."""

    def __init__(self, held: object) -> None:
        self._held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._held is self._held


def build(model: keras.Model, batch: Batch, *, scored: bool) -> None:
    """Make the variables that do not exist yet: the model's and, if `scored`, the metrics' and optimizer's."""
    x, (y, sample_weight) = tree.map_structure(_symbolic, batch)
    if scored:
        model._symbolic_build(data_batch=(x, y, sample_weight))
    elif not all(layer.built for layer in model._flatten_layers()):
        compute_output_spec(model, x, training=False)
        model._post_build()


def _symbolic(leaf: Any) -> Any:
    if not isinstance(leaf, (Tensor, np.ndarray)):
        return leaf
    dtype = keras.backend.standardize_dtype(leaf.dtype)
    return keras.KerasTensor(tuple(leaf.shape), keras.config.floatx() if keras.backend.is_float_dtype(dtype) else dtype)
