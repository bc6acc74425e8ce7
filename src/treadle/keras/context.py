"""What Keras code sees of an engine frame."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import torch
from keras.src.random.seed_generator import global_seed_generator
from torch import Tensor

from treadle.engine.frame import Frame, Moments
from treadle.engine.rounding import NARROW
from treadle.errors import UnsupportedError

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

    def value(self, variable: Any) -> Tensor:
        """Return a variable as its layer reads it, which under a mixed policy is in the narrow type."""
        value = self._stored(variable)
        return value.to(self.dtype) if self.dtype in NARROW and variable._autocast else value

    def assign(self, variable: Any, value: Tensor) -> None:
        name, frame = self.names[id(variable)], self.frame
        if name in frame.weights:
            raise UnsupportedError(f"a layer assigns to the trainable weight {name} during a pass")
        (frame.new_state if name in frame.state else frame.new_tallies)[name] = value.detach()

    def pool(self, layer: Any, moments: Moments) -> bool:
        """Hand a batch norm's moments to the engine, if it is one whose statistics the engine moves."""
        if pooled := getattr(layer, POOLED, False):
            self.frame.moments[self.names[id(layer.moving_mean)]] = moments
        return pooled

    @contextmanager
    def stateless(self, user: str, variables: Iterable[Any], stream: int) -> Iterator[list[Tensor]]:
        """Run Keras code on the frame's tensors, pass on what it assigns, and yield the losses that it adds.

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
                value = ((self.frame.draws.key + ((stream << 20) + (number << 10))) % 2**30).int()
            scope.state_mapping[id(variable)] = value
        before = dict(scope.state_mapping)
        with scope:
            yield scope.losses
        if len(scope.state_mapping) != len(before):
            raise UnsupportedError(f"{user} assigns to a variable that is not one of its own weights or metrics")
        for variable in own:
            if (value := scope.state_mapping[id(variable)]) is not before[id(variable)]:
                self.assign(variable, value)

    def _stored(self, variable: Any) -> Tensor:
        name, frame = self.names[id(variable)], self.frame
        tables = frame.weights, frame.new_state, frame.state, frame.new_tallies, frame.tallies
        return next(table[name] for table in tables if name in table)
