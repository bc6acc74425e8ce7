"""The plain path: a model's own `train_step`, `test_step` and `predict_step`, called as stock Keras calls them.

Such a step applies its own updates, so the engine cannot add up its gradients. Instead it gets the micro-batches of a
whole update as one batch, which is what accumulation and replicas stand for.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from zlib import crc32

import keras
import torch
from keras import tree
from keras.src.random.seed_generator import global_seed_generator
from torch import Tensor, nn

from treadle.engine import hardware
from treadle.engine.core import HALF_DTYPES, KeyedRNG, MicroBatch, NumericsChecks, backend_flags
from treadle.engine.loop import Loop
from treadle.errors import DimensionError, UnsupportedError
from treadle.keras import precision
from treadle.keras.context import rnn_states
from treadle.keras.devices import device_of

_BATCH_NORMS = keras.layers.BatchNormalization, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def overrides(model: keras.Model, step: str) -> bool:
    return getattr(type(model), step) is not getattr(keras.Model, step) or step in vars(model)


class PlainSteps:
    """Runs a model's steps on micro-batches whose `inputs` are the step's whole `data` argument."""

    def __init__(self, model: keras.Model, loop: Loop) -> None:
        self._model, self._loop = model, loop
        self._device = device_of(model)
        self.logs: Any = {}
        """What the last `train_step` or `test_step` returned."""

    def check_training(self, cause: str) -> None:
        """Raise if the plan asks for something that one step on the whole batch cannot give."""
        model, plan, processes = self._model, self._loop.plan, self._loop.mesh.world.size
        several = plan.accumulation * plan.replicas > 1
        modules = (module for layer in model._flatten_layers() for module in layer.modules())
        norms = (m for m in modules if isinstance(m, _BATCH_NORMS) and getattr(m, "trainable", True))
        has_half = any(variable.value.dtype in HALF_DTYPES for variable in model.trainable_weights)
        if processes > 1:
            conflict = f"{processes} processes cannot share its gradients; use one process"
        elif several and plan.reduction != "mean":
            conflict = f"reduction={plan.reduction!r} has no micro-batches to add; use 'mean', or one micro-batch"
        elif plan.global_batch > plan.micro_batch * plan.norm_group and (norm := next(norms, None)) is not None:
            conflict = (
                f"{getattr(norm, 'name', type(norm).__name__)} cannot take its statistics by norm group; "
                "use accumulation=1 and norm_group=replicas"
            )
        elif several and any(map(rnn_states, model._flatten_layers())):
            conflict = "a stateful RNN cannot carry its state between micro-batches; use accumulation=1"
        elif plan.loss_scale is not None:
            conflict = f"loss_scale={plan.loss_scale!r} cannot reach its loss; use Keras's LossScaleOptimizer"
        elif has_half and (plan.precision == "16.16" or plan.stochastic_rounding):
            setting = "stochastic_rounding=True" if plan.stochastic_rounding else "precision='16.16'"
            conflict = f"{setting} cannot round its updates from float32; keep the weights in float32"
        else:
            return
        raise UnsupportedError(f"{cause}, so each update is one call of train_step on the whole batch, and {conflict}")

    def execute(self, steps: Iterator[list[MicroBatch]], ends: Callable[[], bool]) -> None:
        """Run updates on these micro-steps until `ends()` or the end of the data."""
        state = self._loop.train_state
        while update := list(itertools.islice(steps, self._loop.plan.accumulation)):
            data = _concatenate([batch.inputs for step in update for batch in step])
            with self._settings(state.micro_steps):
                self.logs = self._model.train_step(data)
            state.updates += 1
            state.micro_steps += len(update)
            if ends():
                break

    def test(self, step: Sequence[MicroBatch], index: int) -> list[Any]:
        """Return each replica's logs for micro-step number `index`."""
        results = []
        for replica, batch in enumerate(step):
            with torch.no_grad(), self._settings("inference", self._loop.train_state.updates, index, replica):
                results.append(self._model.test_step(batch.inputs))
        self.logs = results[-1]
        return results

    def predict(self, step: Sequence[MicroBatch], index: int) -> list[Any]:
        """Return each replica's output for micro-step number `index`."""
        mesh, outputs = self._loop.mesh, []
        for replica in filter(range(len(step)).__contains__, mesh.replicas):
            with torch.no_grad(), self._settings("inference", self._loop.train_state.updates, index, replica):
                output = self._model.predict_step(step[replica].inputs)
            outputs.append(tree.map_structure(_widen, output))
        return list(itertools.chain.from_iterable(mesh.replica_group.all_gather(outputs)))

    @contextmanager
    def _settings(self, *position: object) -> Iterator[None]:
        """Apply the plan's precision, checks and seed. Without a seed, random numbers are stock Keras's."""
        plan, layers = self._loop.plan, self._model._flatten_layers
        compute, weights, _ = hardware.dtypes(plan.precision)
        with ExitStack() as stack:
            stack.enter_context(backend_flags(plan.precision))
            stack.enter_context(precision.float64_mode(weights))
            if compute != weights:
                # Turn off autocast's cache of cast weights, because a step may use a weight again after its update.
                stack.enter_context(torch.autocast(self._device.type, compute, cache_enabled=False))
            if plan.check_numerics:
                scaled = isinstance(getattr(self._model, "optimizer", None), keras.optimizers.LossScaleOptimizer)
                names = {layer: layer.path or layer.name for layer in layers()}
                stack.enter_context(NumericsChecks(backward=not scaled).on_modules(names))
            if plan.seed is not None:
                key = self._loop.train_state.key(self._device, *position)
                _reseed([global_seed_generator(), *(rng for layer in layers() for rng in layer._seed_generators)], key)
                stack.enter_context(KeyedRNG(key))
            yield


def _reseed(generators: Iterable[Any], key: Tensor) -> None:
    """Set Keras's seed generators from `key`. As on the engine, those with the same `seed=` get the same numbers."""
    for index, generator in enumerate(generators):
        offset = index << 10 if generator._initial_seed is None else crc32(str(generator._initial_seed).encode())
        generator.state.assign(((key + offset) % 2**30).int())


def _concatenate(batches: Sequence[Any]) -> Any:
    def join(*leaves: Any) -> Any:
        if not all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
            if any(leaf != leaves[0] for leaf in leaves):
                raise DimensionError("a value without an axis of samples differs between an update's micro-batches")
            return leaves[0]
        if len(shapes := {tuple(leaf.shape[1:]) for leaf in leaves}) > 1:
            raise DimensionError(
                f"train_step gets an update's micro-batches as one batch, but their samples have the shapes "
                f"{sorted(shapes)}; pad them to one shape, or use accumulation=1 and replicas=1"
            )
        return torch.cat(leaves)

    return batches[0] if len(batches) == 1 else tree.map_structure(join, *batches)


def _widen(output: Any) -> Any:
    return output.float() if isinstance(output, Tensor) and output.dtype in HALF_DTYPES else output
