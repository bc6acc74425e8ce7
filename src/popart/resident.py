"""The tensors that a session has on its device, by PopART's ids."""

from collections.abc import Iterable

import torch
from torch import Tensor

from popart import names
from popart.assembly import Assembly
from popart.errors import popart_exception
from popart.tensor_info import TensorInfo
from popart.update import SessionOptimizer
from treadle.engine.core import Tensors
from treadle.errors import nearest

_SCALAR_TYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16}


class Resident:
    """Those of an inference session, which are the graph's own."""

    def __init__(self, assembly: Assembly) -> None:
        self._ids, self._model, self._program = assembly.ids, assembly.model, assembly.program

    def info(self, id: str) -> TensorInfo:
        prefix, name = self._ids.subject(id)
        if prefix:
            raise popart_exception(f"there is no {id!r}: only a training session has tensors that start with {prefix}")
        return self._model.info(self._ids.require(name, repr(id)))

    def tensors(self) -> Tensors:
        """Return those of which the host has a copy."""
        return self._program.tensors

    def upload(self, tensors: Tensors) -> None:
        self._program.upload({name: tensors[name] for name in self._model.initial})


class TrainingResident(Resident):
    """A training session also has gradients, and the optimizer's state and settings."""

    def __init__(self, assembly: Assembly, optimizer: SessionOptimizer) -> None:
        super().__init__(assembly)
        self._optimizer, self._accumulates = optimizer, assembly.counts.accumulation > 1
        if any(self._ids.subject(anchor).prefix == names.ACCUMULATOR for anchor in assembly.flow.anchors()):
            optimizer.gradients = {}

    def info(self, id: str) -> TensorInfo:
        prefix, name = self._ids.subject(id)
        if not prefix:
            return super().info(id)
        if prefix != names.GRADIENT:
            tensor = self._read(id, self.tensors())
            return TensorInfo(tensor.dtype, tensor.shape)
        info = self._model.info(self._ids.require(name, repr(id)))
        if name not in self._model.differentiable or not info.torch.is_floating_point:
            raise popart_exception(f"there is no {id!r}: no gradient of the loss {self._model.loss!r} reaches {name!r}")
        return info

    def tensors(self) -> Tensors:
        """An accumulator is empty between updates, so its zeros are only there for those who look for it."""
        weights = self._program.weights() if self._accumulates else {}
        zeros = {names.ACCUMULATOR + name: x.new_zeros(()).expand(x.shape) for name, x in weights.items()}
        return self._program.tensors | zeros | self._optimizer.state()

    def upload(self, tensors: Tensors) -> None:
        super().upload(tensors)
        for name, tensor in self._optimizer.state().items():
            tensor.copy_(tensors[name])

    def snapshot(self, ids: Iterable[str]) -> Tensors:
        """Return copies of tensors that no pass computes, as the last update left them."""
        held = self._program.tensors | self._optimizer.state()
        return {id: self._read(id, held).detach().clone() for id in ids}

    def _read(self, id: str, held: Tensors) -> Tensor:
        prefix, name = self._ids.subject(id)
        if prefix == names.ACCUMULATOR and name in self._model.weights:
            summed = (self._optimizer.gradients or {}).get(name)
            return torch.zeros_like(held[name]) if summed is None else summed.to(held[name].dtype)
        if name in _SCALAR_TYPES and prefix in (scalars := self._optimizer.scalars()):
            return torch.tensor(scalars[prefix], dtype=_SCALAR_TYPES[name])
        key = name if prefix in ("", names.UPDATED) else id
        if key not in held:
            raise popart_exception(f"{id!r} is not a tensor of this session or its optimizer{nearest(id, held)}")
        return held[key]
