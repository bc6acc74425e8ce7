"""What crosses from one run of stages to the next, when that is on another process."""

from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.core import Frame, pytree
from treadle.engine.distributed import TensorSpec
from treadle.errors import UnsupportedError


@dataclass(frozen=True)
class _Place:
    """Stands for a tensor, with the tensors that hang on it as attributes, such as a Keras mask."""

    index: int
    attributes: tuple[tuple[str, int], ...]


class _Parts(NamedTuple):
    structure: Any
    leaves: list[Any]
    tensors: list[Tensor]


class Boundary:
    """Only tensors are sent. Every process knows the rest from its own rehearsal, and takes it to stay the same."""

    def __init__(self, values: Any, frame: Frame) -> None:
        self._structure, self._leaves, tensors = _take_apart(values, frame)
        self.specs = [TensorSpec.of(tensor) for tensor in tensors]
        self.differentiable = [tensor.requires_grad for tensor in tensors]
        self._rng_count = frame.rng.count

    def leave(self, values: Any, frame: Frame) -> list[Tensor]:
        _, leaves, tensors = _take_apart(values, frame)
        now = [*((tuple(x.shape), x.dtype) for x in tensors), *(x for x in leaves if isinstance(x, Number))]
        then = [*((x.shape, x.dtype) for x in self.specs), *(x for x in self._leaves if isinstance(x, Number))]
        if now != then:
            raise UnsupportedError(
                f"a stage hands on {now}, but handed on {then} for inputs of the same shapes; "
                "between processes, shapes and Python values cannot depend on the data, so move the split"
            )
        return tensors

    def enter(self, tensors: list[Tensor], frame: Frame) -> Any:
        def restored(place: _Place) -> Tensor:
            vars(own[place.index]).update({name: own[index] for name, index in place.attributes})
            return own[place.index]

        own = [tensor.clone() for tensor in tensors]  # The first layer may work in place.
        leaves = [restored(leaf) if isinstance(leaf, _Place) else leaf for leaf in self._leaves]
        values, frame.penalties, frame.layer_losses = self._structure.unflatten(leaves)
        frame.rng.count = self._rng_count
        return values

    def idle(self, absent: Tensor) -> tuple[int, ...]:
        """Return the places of the tensors that could have had a gradient, given which had none."""
        return tuple(place for place, flag in enumerate(absent.tolist()) if flag and self.differentiable[place])

    def as_sources(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return received tensors as the leaves of a new graph."""
        pairs = zip(tensors, self.differentiable, strict=True)
        return [tensor.detach().requires_grad_(wanted and torch.is_grad_enabled()) for tensor, wanted in pairs]


def _take_apart(values: Any, frame: Frame) -> _Parts:
    """A tensor that occurs twice is sent once."""
    tensors: dict[int, tuple[int, Tensor]] = {}

    def number(tensor: Tensor) -> int:
        return tensors.setdefault(id(tensor), (len(tensors), tensor))[0]

    def place(tensor: Tensor) -> _Place:
        attached = {name: value for name, value in vars(tensor).items() if type(value) is type(tensor)}
        return _Place(number(tensor), tuple((name, number(value)) for name, value in attached.items()))

    leaves, structure = pytree.tree_flatten((values, frame.penalties, frame.layer_losses))
    leaves = [place(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return _Parts(structure, leaves, [tensor for _, tensor in tensors.values()])
