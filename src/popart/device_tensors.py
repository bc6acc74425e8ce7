"""The tensors that a session has on its device, by PopART's ids."""

from collections.abc import Iterable

import torch
from torch import Tensor

from popart import prefixes
from popart.errors import popart_exception
from popart.session_parts import SessionParts
from popart.tensor_info import TensorInfo
from popart.update import SessionOptimizer
from treadle.engine.core import Tensors
from treadle.errors import did_you_mean

_SCALAR_TYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16}


class DeviceTensors:
    """The tensors of an inference session: those of the graph, with no gradients or optimizer state."""

    def __init__(self, parts: SessionParts) -> None:
        self._ids, self._model, self._program = parts.ids, parts.model, parts.program

    def info(self, id: str) -> TensorInfo:
        prefix, name = self._ids.parse(id)
        if prefix:
            raise popart_exception(f"there is no {id!r}: only a training session has tensors that start with {prefix}")
        return self._model.info(self._ids.require(name, repr(id)))

    def tensors(self) -> Tensors:
        """Return the tensors that `weightsToHost` downloads."""
        return self._program.tensors

    def upload(self, tensors: Tensors) -> None:
        self._program.upload({name: tensors[name] for name in self._model.initializers})


class TrainingDeviceTensors(DeviceTensors):
    """A training session also has gradients, and the optimizer's state and settings."""

    def __init__(self, parts: SessionParts, optimizer: SessionOptimizer) -> None:
        super().__init__(parts)
        self._optimizer, self._accumulates = optimizer, parts.counts.accumulation > 1
        if any(self._ids.parse(anchor).prefix == prefixes.ACCUMULATOR for anchor in parts.flow.anchors()):
            optimizer.gradients = {}

    def info(self, id: str) -> TensorInfo:
        prefix, name = self._ids.parse(id)
        if not prefix:
            return super().info(id)
        if prefix != prefixes.GRADIENT:
            tensor = self._read(id, self.tensors())
            return TensorInfo(tensor.dtype, tensor.shape)
        info = self._model.info(self._ids.require(name, repr(id)))
        if name not in self._model.differentiable or not info.torch.is_floating_point:
            raise popart_exception(f"there is no {id!r}: no gradient of the loss {self._model.loss!r} reaches {name!r}")
        return info

    def tensors(self) -> Tensors:
        """Add the optimizer's state and, as in PopART, the gradient accumulators, which are zero between updates."""
        weights = self._program.weights() if self._accumulates else {}
        zeros = {prefixes.ACCUMULATOR + name: x.new_zeros(()).expand(x.shape) for name, x in weights.items()}
        return self._program.tensors | zeros | self._optimizer.state()

    def upload(self, tensors: Tensors) -> None:
        super().upload(tensors)
        for name, tensor in self._optimizer.state().items():
            tensor.copy_(tensors[name])

    def snapshot(self, ids: Iterable[str]) -> Tensors:
        """Return copies of weights, accumulators or optimizer state, as of the last update."""
        tensors = self._program.tensors | self._optimizer.state()
        return {id: self._read(id, tensors).detach().clone() for id in ids}

    def _read(self, id: str, tensors: Tensors) -> Tensor:
        prefix, name = self._ids.parse(id)
        if prefix == prefixes.ACCUMULATOR and name in self._model.weights:
            summed = (self._optimizer.gradients or {}).get(name)
            return torch.zeros_like(tensors[name]) if summed is None else summed.to(tensors[name].dtype)
        if name in _SCALAR_TYPES and prefix in (scalars := self._optimizer.scalars()):
            return torch.tensor(scalars[prefix], dtype=_SCALAR_TYPES[name])
        key = name if prefix in ("", prefixes.UPDATED) else id
        if key not in tensors:
            hint = did_you_mean(id, tensors)
            raise popart_exception(f"{id!r} is not a tensor of this session or its optimizer{hint}")
        return tensors[key]
