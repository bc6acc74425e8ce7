"""Flattens the values that pass between stages on different processes into tensors, and rebuilds them."""

from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.core import Frame, pytree
from treadle.engine.distributed import TensorSpec
from treadle.engine.pipelining.calls import Name
from treadle.errors import UnsupportedError


@dataclass(frozen=True)
class _TensorRef:
    """The index of a tensor among those sent, and the indices of its tensor attributes, such as a Keras mask."""

    index: int
    attributes: dict[str, int]


class Crossing(NamedTuple):
    """The tensors that go from one stage group of a torch module to the next. `PartialRun` finds them by name."""

    names: list[Name]
    specs: list[TensorSpec]
    requires_grad: list[bool]


class Boundary:
    """The values passed between two stage groups. Only tensors are sent: the rest are constants from a trial pass."""

    def __init__(self, values: Any, frame: Frame) -> None:
        self._treespec, self._leaves, tensors = _flatten(values, frame)
        self.specs = [TensorSpec.of(tensor) for tensor in tensors]
        self.requires_grad = [tensor.requires_grad for tensor in tensors]
        self._rng_count = frame.rng.count

    def flatten(self, values: Any, frame: Frame) -> list[Tensor]:
        _, leaves, tensors = _flatten(values, frame)
        actual = [*((tuple(x.shape), x.dtype) for x in tensors), *(x for x in leaves if isinstance(x, Number))]
        expected = [*((x.shape, x.dtype) for x in self.specs), *(x for x in self._leaves if isinstance(x, Number))]
        if actual != expected:
            raise UnsupportedError(
                f"a stage returned {actual}, but earlier returned {expected} for inputs of the same shapes; "
                "shapes and Python values that pass between processes cannot depend on the data, so move the split"
            )
        return tensors

    def unflatten(self, received: list[Tensor], frame: Frame) -> Any:
        def resolve(ref: _TensorRef) -> Tensor:
            vars(tensors[ref.index]).update({name: tensors[index] for name, index in ref.attributes.items()})
            return tensors[ref.index]

        tensors = [tensor.clone() for tensor in received]  # Cloned, because the first layer may change them in place.
        leaves = [resolve(leaf) if isinstance(leaf, _TensorRef) else leaf for leaf in self._leaves]
        values, frame.penalties, frame.layer_losses = self._treespec.unflatten(leaves)
        frame.rng.count = self._rng_count
        return values

    def as_autograd_leaves(self, received: list[Tensor]) -> list[Tensor]:
        pairs = zip(received, self.requires_grad, strict=True)
        return [tensor.detach().requires_grad_(needed and torch.is_grad_enabled()) for tensor, needed in pairs]


def _flatten(values: Any, frame: Frame) -> tuple[Any, list[Any], list[Tensor]]:
    """Return the treespec, the leaves with a `_TensorRef` for each tensor, and the distinct tensors."""
    tensors: dict[int, tuple[int, Tensor]] = {}

    def index(tensor: Tensor) -> int:
        return tensors.setdefault(id(tensor), (len(tensors), tensor))[0]

    def ref(x: Tensor) -> _TensorRef:
        return _TensorRef(index(x), {name: index(value) for name, value in vars(x).items() if type(value) is type(x)})

    leaves, treespec = pytree.tree_flatten((values, frame.penalties, frame.layer_losses))
    leaves = [ref(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return treespec, leaves, [tensor for _, tensor in tensors.values()]
