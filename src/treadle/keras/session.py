"""Builds the engine objects (program, objective, loop and updater) that run a Keras model with a plan."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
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
from treadle.engine.core import MicroBatch
from treadle.engine.data import Infeed, Outfeed
from treadle.engine.distributed import world_group
from treadle.engine.loop import Loop
from treadle.engine.optim import Updater
from treadle.engine.plan import Plan
from treadle.errors import UnsupportedError
from treadle.keras import precision
from treadle.keras.context import WeightAssigned
from treadle.keras.data import Batch
from treadle.keras.devices import device_of
from treadle.keras.objective import KerasObjective
from treadle.keras.plain import PlainSteps, overrides
from treadle.keras.program import KerasProgram
from treadle.keras.update import make_updater


class Setup(NamedTuple):
    plan: Plan
    stages: Sequence[int] = ()
    """The pipeline stage of each call in the graph. If empty, the plan's splits decide."""


class _ReplayingLoop(Loop):
    """Keeps the micro-steps of the update in progress, so that the plain path can take over in the middle of it."""

    def __init__(
        self, program: KerasProgram, objective: KerasObjective, plan: Plan, device: torch.device, kept: int
    ) -> None:
        super().__init__(program, objective, plan, device)
        self.recent: deque[list[MicroBatch]] = deque(maxlen=kept)
        self.taken = 0

    def micro_steps(self, infeed: Infeed) -> Iterator[list[MicroBatch]]:
        for step in super().micro_steps(infeed):
            self.recent.append(step)
            self.taken += 1
            yield step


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
        alone = world_group().size == 1
        # Recomputation and choosing the splits both run layers a second time.
        one_pass = plan.global_batch == plan.micro_batch and not (plan.recompute or plan.stages)
        self._program.in_place = {True: alone and one_pass, False: alone}
        replayed = not one_pass and any(map(_may_assign, model._flatten_layers()))
        kept = plan.accumulation if replayed else 0
        self.loop = _ReplayingLoop(self._program, self.objective, plan, device_of(model), kept)
        self.loop.batch_axis.index = 0
        self._plain = PlainSteps(model, self.loop)
        self._assigns_weights = self._ran_plainly = False
        if previous is not None:
            self.loop.train_state.micro_steps = previous.loop.train_state.micro_steps  # So that no RNG key is reused.

    @cached_property
    def updater(self) -> Updater:
        precision.upcast_optimizer_state(self._model.optimizer)
        return make_updater(self._model.optimizer, self._program, self.loop.plan, self.loop.compiler)

    def check(self, step: str) -> None:
        """Raise if the model overrides `step`, and the plan has no meaning for that."""
        if not overrides(self._model, step):
            return
        cause, processes = f"{type(self._model).__name__} overrides {step}", self.loop.mesh.world.size
        if step == "train_step":
            self._plain.check_training(cause)
        elif step == "test_step" and processes > 1:
            raise UnsupportedError(f"{cause}, whose results {processes} processes cannot combine; use one process")

    def execute(self, infeed: Infeed, outfeed: Outfeed, planned: int | None, ends: Callable[[], bool]) -> None:
        """Run updates until `ends()` or the end of the data: on the engine if it can, and else on the plain path."""
        loop, pending = self.loop, []
        self._ran_plainly = custom = overrides(self._model, "train_step")
        if not custom and not self._assigns_weights:
            offset = loop.taken - loop.train_state.micro_steps
            try:
                loop.execute(infeed, outfeed, self.updater, planned, ends)
                return
            except WeightAssigned as error:
                self._plain.check_training(error.cause)
                if not loop.recent:
                    raise
                self._assigns_weights = True
            pending = list(loop.recent)[loop.train_state.micro_steps + offset - loop.taken :]
        self._ran_plainly, steps = True, itertools.chain(pending, loop.micro_steps(infeed))
        self._plain.execute(steps if custom else (list(map(_packed, step)) for step in steps), ends)

    def steps_to_score(self, infeed: Infeed) -> Iterator[list[MicroBatch]]:
        """`Loop.steps_to_score`. Its first run of each batch must not assign to weights, since a second follows."""
        loop, in_place = self.loop, self._program.in_place
        steps = loop.micro_steps(infeed) if overrides(self._model, "test_step") else loop.steps_to_score(infeed)
        while True:
            self._program.in_place = {}
            try:
                step = next(steps, None)
            finally:
                self._program.in_place = in_place
            if step is None:
                return
            yield step

    def infer(self, step: Sequence[MicroBatch], index: int, *, scored: bool) -> list[Any]:
        """Run micro-step number `index` of inference. Return each replica's scores, or else its predictions."""
        self._ran_plainly = overrides(self._model, "test_step" if scored else "predict_step")
        if not self._ran_plainly:
            return [result if scored else result[0] for _, result in self.loop.infer(step, index, scored=scored)]
        return (self._plain.test if scored else self._plain.predict)(step, index)

    def logs(self, *, final: bool = False) -> dict[str, Any]:
        """Return the logs for a batch callback or, if `final`, those of the epoch."""
        if not self._ran_plainly:
            return self.objective.logs()
        logs = self._plain.logs
        return dict((self._model._get_metrics_result_or_logs(logs) if final else logs) or {})


def _may_assign(layer: Any) -> bool:
    """Whether a layer could assign to a trainable weight. Of Keras's own code, only one layer does."""
    stock = type(layer).__module__.startswith("keras.") and "call" not in vars(layer)
    return not stock or isinstance(layer, (keras.layers.SpectralNormalization, keras.layers.Lambda))


def _packed(batch: MicroBatch) -> MicroBatch:
    return batch._replace(inputs=keras.utils.pack_x_y_sample_weight(batch.inputs, *batch.target))


def fingerprint(model: keras.Model, setup: Setup) -> object:
    """Return a value that changes when the model is recompiled, layers are added or rebuilt, or the seed is set."""
    optimizer = getattr(model, "optimizer", None)
    parts = [model._loss_tracker, optimizer, *model._flatten_layers(), *model.weights, *model.metrics_variables]
    scale = getattr(optimizer, "loss_scale_factor", None)
    # Compare by `id`, and keep each object alive so that a new object cannot reuse its `id`.
    return setup, [(id(part), part) for part in parts], scale, model.run_eagerly, torch.initial_seed()


def build_variables(model: keras.Model, batch: Batch, *, scored: bool, whole: bool) -> None:
    """Create any missing variables: the model's and, if `scored`, those of the metrics and the optimizer.

    `whole` is as for `Feed`.
    """
    x, (y, sample_weight) = tree.map_structure(_to_keras_tensor, batch)
    if scored:
        model._symbolic_build(data_batch=x if whole else (x, y, sample_weight))
    elif not whole and not all(layer.built for layer in model._flatten_layers()):
        compute_output_spec(model, x, training=False)
        model._post_build()


def _to_keras_tensor(leaf: Any) -> Any:
    if not isinstance(leaf, (Tensor, np.ndarray)):
        return leaf
    dtype = keras.backend.standardize_dtype(leaf.dtype)
    return keras.KerasTensor(tuple(leaf.shape), keras.config.floatx() if keras.backend.is_float_dtype(dtype) else dtype)
