"""Each replica's own copy of the variables. Replica 0 uses the variable's own tensor, so the host sees its values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import torch
from keras.src.backend.common.variables import Variable
from torch import Tensor
from torch.nn import Parameter

from treadle.compat.replicas.lockstep import current_replica
from treadle.compat.torch_internals import version_of


class _Kept(NamedTuple):
    version: int
    """That of replica 0's tensor at the end of the run. It is another once the host has assigned to the variable."""
    by_replica: list[Tensor]


class ReplicaVariables:
    """The copies for one function on `count` replicas. Those that differ from replica 0's last until its next run."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._kept: dict[int, _Kept] = {}
        self._copies: dict[int, list[Tensor]] = {}
        self._losses: dict[tuple[int, int], tuple[Any, list[Tensor]]] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Give each replica its own variables and `add_loss` terms. A class's property hides an instance's value."""
        Variable._value = property(self._value_of, lambda variable, value: vars(variable).update(_value=value))
        keras.Layer._losses = property(self._losses_of, lambda layer, value: vars(layer).update(_losses=value))
        try:
            yield
        finally:
            del Variable._value, keras.Layer._losses
            for key, (first, *others) in self._copies.items():
                self._kept.pop(key, None)
                if not all(torch.equal(first, other) for other in others):
                    self._kept[key] = _Kept(version_of(first), [first, *others])
            self._copies, self._losses = {}, {}

    def _value_of(self, variable: Any) -> Any:
        value, replica = vars(variable)["_value"], current_replica()
        # Replicas share a seed generator, so that each draws other numbers from it.
        if value is None or replica is None or variable._name == "seed_generator_state":
            return value
        if id(value) not in self._copies:  # This is the run's first use, so no replica has changed the variable yet.
            kept = self._kept.get(id(value))
            sources = kept.by_replica if kept and kept.version == version_of(value) else [value] * self._count
            others = [Parameter(source.detach().clone(), value.requires_grad) for source in sources[1:]]
            self._copies[id(value)] = [value, *others]
        return self._copies[id(value)][replica.index]

    def _losses_of(self, layer: Any) -> list[Tensor]:
        if (replica := current_replica()) is None or replica.index == 0:
            return vars(layer)["_losses"]
        return self._losses.setdefault((id(layer), replica.index), (layer, []))[1]
