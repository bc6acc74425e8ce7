"""What Keras code sees of an engine frame."""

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

from treadle.engine.core import HALF_DTYPES, Frame, Moments
from treadle.engine.distributed import active_sync_mode
from treadle.errors import InputError, UnsupportedError

POOLED = "pools_statistics"
"""Set this attribute on a stock BatchNormalization to make it Graphcore's `custom_batch_norm`."""


@dataclass(frozen=True)
class Context:
    frame: Frame
    names: Mapping[int, str]
    """The frame's name for each Keras variable, by the variable's `id`."""
    dtype: torch.dtype
    """The type that the layer's policy computes in."""
    training: bool
    logits: bool = False
    """Whether this call is to leave out its softmax."""
    seeded: Mapping[int, int] = field(default_factory=dict)
    """Where the seed generators that were given a seed restart in this call, by the `id` of their state."""

    def value(self, variable: Any) -> Tensor:
        """Return a variable as its layer reads it, which under a mixed policy is in the narrow type."""
        value = self._stored(variable)
        return value.to(self.dtype) if self.dtype in HALF_DTYPES and variable._autocast else value

    def assign(self, variable: Any, value: Tensor) -> None:
        name, frame = self.names[id(variable)], self.frame
        if name in frame.weights:
            raise UnsupportedError(f"a layer assigns to the trainable weight {name} during a pass")
        (frame.new_state if name in frame.state else frame.new_metric_state)[name] = value.detach()

    def pool(self, layer: Any, moments: Moments) -> bool:
        """Hand a batch norm's moments to the engine, if it is one whose statistics the engine moves."""
        if pooled := getattr(layer, POOLED, False):
            self.frame.moments[self.names[id(layer.moving_mean)]] = moments
        return pooled

    @contextmanager
    def stateless(self, user: str, variables: Iterable[Any], stream: int) -> Iterator[None]:
        """Run Keras code on the frame's tensors, and pass on what it assigns.

        Args:
            user: The code's name, for an error.
            variables: All that it may use. Any that the frame lacks is the state of a seed generator.
            stream: Seed generators restart from the frame's key, at a point that this number picks.
        """
        own, scope = [], keras.StatelessScope(collect_losses=True)
        for number, variable in enumerate([*variables, global_seed_generator().state]):
            if id(variable) in self.names:
                own.append(variable)
                value = self._stored(variable)
            else:
                start = self.seeded.get(id(variable), (stream << 20) + (number << 10))
                value = ((self.frame.rng.key + start) % 2**30).int()
            scope.state_mapping[id(variable)] = value
        before = dict(scope.state_mapping)
        with scope:
            yield
        if len(scope.state_mapping) != len(before):
            raise UnsupportedError(f"{user} assigns to a variable that is not one of its own weights or metrics")
        for variable in own:
            if (value := scope.state_mapping[id(variable)]) is not before[id(variable)]:
                self.assign(variable, value)

    def call(self, operation: Any, args: Any, kwargs: dict[str, Any], stream: int) -> Any:
        """Run an operation's own `call` on the frame's tensors, and pass on the state and losses that it leaves."""
        if not isinstance(operation, keras.Layer):
            variables = [leaf for leaf in tree.flatten((args, kwargs)) if isinstance(leaf, keras.Variable)]
            with self.stateless(operation.name, [v for v in variables if id(v) in self.names], stream):
                return operation(*args, **kwargs)
        inner, weights, checks = operation._flatten_layers(), len(operation.weights), self.frame.checks
        carried = [state for layer in inner for state in carried_states(layer)]
        metered = [variable for variable in operation.metrics_variables if id(variable) in self.names]
        with (
            checks.on_modules({layer: layer.path or layer.name for layer in inner[1:]}) if checks else nullcontext(),
            self.stateless(operation.name, [*operation.variables, *carried, *metered], stream),
            _spanning_norms(inner),
        ):
            output = operation(*args, **{"training": self.training} | kwargs)
            if len(operation.weights) != weights:
                raise InputError(
                    f"{operation.name} made weights on its first call; call the model once before lowering it"
                )
            self.frame.layer_losses += [(layer, term) for layer in inner for term in layer._get_own_losses()]
        return output

    def _stored(self, variable: Any) -> Tensor:
        name, frame = self.names[id(variable)], self.frame
        tables = frame.weights, frame.new_state, frame.state, frame.new_metric_state, frame.metric_state
        return next(table[name] for table in tables if name in table)


@contextmanager
def _spanning_norms(layers: Iterable[Any]) -> Iterator[None]:
    """If the norm group spans processes, have the batch norms that run their own `call` take its moments."""
    spanning = active_sync_mode()
    norms = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)] if spanning else []

    def moments(layer: Any, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if mask is not None or spanning is None:
            raise UnsupportedError(f"{layer.name} has a mask, so its norm group cannot span processes")
        return spanning.moments(inputs, layer._reduction_axes)[:2]

    for layer in norms:
        vars(layer)["_moments"] = partial(moments, layer)
    try:
        yield
    finally:
        for layer in norms:
            del vars(layer)["_moments"]


def carried_states(layer: Any) -> list[Any]:
    """Return what a stateful RNN hands from one batch to the next. Keras keeps it apart from the weights."""
    return tree.flatten(layer.states) if isinstance(layer, keras.layers.RNN) and layer.stateful else []


def seeded_starts(operations: Iterable[Any]) -> Iterator[dict[int, int]]:
    """Yield `Context.seeded` for each call in turn.

    Layers with the same seed draw alike, which is how an image and its mask are augmented together. A
    shared layer draws anew at each use.
    """
    uses = Counter[int]()
    for operation in operations:
        inner = operation._flatten_layers() if isinstance(operation, keras.Layer) else []
        seeds = {id(made.state): made._initial_seed for layer in inner for made in layer._seed_generators}
        uses.update(seeds.keys())
        yield {state: crc32(f"{seed} {uses[state]}".encode()) for state, seed in seeds.items() if seed is not None}
