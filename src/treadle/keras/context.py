"""Runs Keras code statelessly: variables are read from the engine's `Frame`, and assignments are recorded in it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from zlib import crc32

import keras
import torch
from keras import tree
from keras.src.random.seed_generator import global_seed_generator
from torch import Tensor

from treadle.engine.core import HALF_DTYPES, Frame
from treadle.engine.distributed import active_sync_mode
from treadle.errors import InputError, UnsupportedError

POOLED = "pools_statistics"
"""Set this attribute to True to make a BatchNormalization a `PooledNorm`: one statistics update per optimizer step."""
UNBIASED = "unbiased_variance"
"""Set this attribute to True to give a lowered BatchNormalization's moving variance Bessel's correction."""


class WeightAssigned(UnsupportedError):
    """A layer assigned to a trainable weight in a pass that may not change one. The model is as it was."""

    def __init__(self, name: str) -> None:
        self.cause = f"a layer assigns to the trainable weight {name}"
        super().__init__(f"{self.cause}, which a pass cannot do here; train it with treadle.keras.accelerate and fit")


@dataclass(frozen=True)
class Context:
    frame: Frame
    names: Mapping[int, str]
    """Maps the `id` of each Keras variable to the name of its tensor in the frame."""
    dtype: torch.dtype
    """The compute dtype of the layer's dtype policy."""
    training: bool
    logits: bool = False
    """Whether the layer should skip its final softmax and return logits."""
    seed_offsets: Mapping[int, int] = field(default_factory=dict)
    """What to add to the frame's RNG key to reseed each explicitly seeded `SeedGenerator`, by the `id` of its state."""
    in_place: bool | None = None
    """Whether a trainable weight, or any weight in inference, may be assigned at once as in stock Keras. That needs
    a pass that runs once, on the whole batch. With None, inference leaves the weights as they are."""

    @property
    def discards_assignments(self) -> bool:
        return self.in_place is None and not self.frame.training

    def read(self, variable: Any) -> Tensor:
        """Return a variable's tensor, autocast to 16 bits under a mixed-precision policy as Keras would do."""
        value = self._lookup(variable)
        return value.to(self.dtype) if self.dtype in HALF_DTYPES and variable._autocast else value

    def assign(self, variable: Any, value: Tensor) -> None:
        name, frame = self.names[id(variable)], self.frame
        if name not in frame.weights and name not in frame.state:
            frame.new_metric_state[name] = value.detach()
        elif self.discards_assignments or (name in frame.state and frame.training):
            frame.new_state[name] = value.detach()
        elif self.in_place and self._lookup(variable) is variable._value:  # A trace has tensors of its own.
            variable._direct_assign(value)
        elif frame.training:
            raise WeightAssigned(name)
        else:
            raise UnsupportedError(
                f"a layer assigns to {name} in inference, where batches must then run in one process"
            )

    @contextmanager
    def stateless_scope(self, caller: str, variables: Iterable[Any], stream: int) -> Iterator[None]:
        """Run the block in a `StatelessScope` over the frame's tensors, and record its assignments in the frame.

        Args:
            caller: Names the code in error messages.
            variables: Every variable that the block may use. One that is not in the frame must be a generator's state.
            stream: Selects an independent random stream. Generators are reseeded from it and the frame's RNG key.
        """
        in_frame, scope = [], _Scope(self)
        for index, variable in enumerate([*variables, global_seed_generator().state]):
            if id(variable) in self.names:
                in_frame.append(variable)
                value = self._lookup(variable)
            else:
                offset = self.seed_offsets.get(id(variable), (stream << 20) + (index << 10))
                value = ((self.frame.rng.key + offset) % 2**30).int()
            scope.state_mapping[id(variable)] = value
        before = dict(scope.state_mapping)
        with scope:
            yield
        if scope.refusal:
            raise scope.refusal
        if len(scope.state_mapping) != len(before):
            raise UnsupportedError(f"{caller} assigns to a variable that is not one of its own weights or metrics")
        for variable in in_frame:
            if (value := scope.state_mapping[id(variable)]) is not before[id(variable)]:
                self.assign(variable, value)

    def call(self, operation: Any, args: Any, kwargs: dict[str, Any], stream: int) -> Any:
        """Call a Keras layer or operation statelessly, and record its state updates and losses in the frame."""
        if not isinstance(operation, keras.Layer):
            variables = [leaf for leaf in tree.flatten((args, kwargs)) if isinstance(leaf, keras.Variable)]
            with self.stateless_scope(operation.name, [v for v in variables if id(v) in self.names], stream):
                return operation(*args, **kwargs)
        layers, weight_count, checks = operation._flatten_layers(), len(operation.weights), self.frame.checks
        states = [state for layer in layers for state in rnn_states(layer)]
        metric_variables = [variable for variable in operation.metrics_variables if id(variable) in self.names]
        with (
            checks.on_modules({layer: layer.path or layer.name for layer in layers[1:]}) if checks else nullcontext(),
            self.stateless_scope(operation.name, [*operation.variables, *states, *metric_variables], stream),
            _sync_batch_norms(layers),
        ):
            output = operation(*args, **{"training": self.training} | kwargs)
            if len(operation.weights) != weight_count:
                raise InputError(
                    f"{operation.name} creates weights when called; call the model once before lowering it"
                )
            self.frame.layer_losses += [(layer, term) for layer in layers for term in layer._get_own_losses()]
        return output

    def _lookup(self, variable: Any) -> Tensor:
        name, frame = self.names[id(variable)], self.frame
        tables = frame.weights, frame.new_state, frame.state, frame.new_metric_state, frame.metric_state
        return next(table[name] for table in tables if name in table)


class _Scope(keras.StatelessScope):
    """Passes an assignment to a trainable weight on at once, so that later reads have a gradient for the weight."""

    def __init__(self, context: Context) -> None:
        super().__init__(collect_losses=True)
        self._context = context
        self.refusal: WeightAssigned | None = None

    def add_update(self, update: tuple[Any, Tensor]) -> None:
        context, (variable, value) = self._context, update
        if context.names.get(id(variable)) not in context.frame.weights or context.discards_assignments:
            super().add_update(update)
            return
        try:
            context.assign(variable, value)
        except WeightAssigned as error:
            self.refusal = error  # Raised at the scope's end, because Keras rewrites an error from inside a layer.


@contextmanager
def _sync_batch_norms(layers: Iterable[Any]) -> Iterator[None]:
    """If batch-norm statistics are shared across processes, patch the batch norms in `layers` to share theirs."""
    sync_mode = active_sync_mode()
    norms = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)] if sync_mode else []

    def moments(layer: Any, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if mask is not None or sync_mode is None:
            raise UnsupportedError(f"{layer.name} has a masked input, so its norm group cannot span processes")
        return sync_mode.moments(inputs, layer._reduction_axes)[:2]

    for layer in norms:
        vars(layer)["_moments"] = partial(moments, layer)
    try:
        yield
    finally:
        for layer in norms:
            del vars(layer)["_moments"]


def rnn_states(layer: Any) -> list[Any]:
    """Return the state variables of a stateful RNN, which `layer.weights` does not include."""
    return tree.flatten(layer.states) if isinstance(layer, keras.layers.RNN) and layer.stateful else []


def seed_offsets(operations: Iterable[Any]) -> Iterator[dict[int, int]]:
    """Yield `Context.seed_offsets` for each operation in order.

    Layers with the same seed get the same random numbers, so that an image and its mask can be augmented together.
    A shared layer gets new numbers each time that it is called.
    """
    uses = Counter[int]()
    for operation in operations:
        sublayers = operation._flatten_layers() if isinstance(operation, keras.Layer) else []
        seeds = {id(rng.state): rng._initial_seed for layer in sublayers for rng in layer._seed_generators}
        uses.update(seeds.keys())
        yield {state: crc32(f"{seed} {uses[state]}".encode()) for state, seed in seeds.items() if seed is not None}
