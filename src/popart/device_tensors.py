"""The tensors that a session has on its device, by PopART's ids."""

from collections.abc import Iterable

import torch
from torch import Tensor

from popart import prefixes
from popart.errors import popart_exception
from popart.host_weights import check_same_spec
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
        self.not_transferred: set[str] = set()
        """The accumulators and optimizer state that a saved model may have, but this session keeps off the host."""

    def info(self, id: str) -> TensorInfo:
        prefix, name = self._ids.parse(id)
        if prefix:
            raise popart_exception(f"there is no {id!r}: only a training session has tensors that start with {prefix}")
        return self._model.info(self._ids.require(name, repr(id)))

    def tensors(self) -> Tensors:
        """Return the tensors that `weightsToHost` downloads."""
        return self._program.tensors

    def upload(self, tensors: Tensors) -> None:
        self._program.upload({name: tensors[name] for name in self._model.initializers.keys() - self.not_transferred})


class TrainingDeviceTensors(DeviceTensors):
    """A training session also has gradients, and the optimizer's state and settings."""

    def __init__(self, parts: SessionParts, optimizer: SessionOptimizer) -> None:
        super().__init__(parts)
        self._optimizer, state, options = optimizer, optimizer.state(), parts.options
        no_sums, no_state = options.disableGradAccumulationTensorStreams, options.disableOptimizerStateTensorStreams
        # SGD's Combined tensor (`ACCL`) is both the accumulator and the state, so only both options keep it back.
        self.not_transferred |= {id for id in state if no_state and (no_sums or not id.startswith(prefixes.ACCL))}
        for id in self.not_transferred & self._model.initializers.keys():
            check_same_spec(id, state[id], self._model.initializers[id].to(state[id].dtype))
            state[id].copy_(self._model.initializers[id])
        for name in self._model.weights:
            self.not_transferred.add(prefixes.ACCL + prefixes.ACCUMULATOR + name)
            if no_sums or parts.counts.accumulation == 1 or prefixes.ACCL + name in state:
                self.not_transferred.add(prefixes.ACCUMULATOR + name)
        if any(self._ids.parse(anchor).prefix == prefixes.ACCUMULATOR for anchor in parts.flow.anchors()):
            optimizer.gradients = {}

    def info(self, id: str) -> TensorInfo:
        prefix, name = self._ids.parse(id)
        if not prefix:
            return super().info(id)
        if prefix != prefixes.GRADIENT:
            tensor = self._read(id, self._program.tensors | self._optimizer.state())
            return TensorInfo(tensor.dtype, tensor.shape)
        info = self._model.info(self._ids.require(name, repr(id)))
        if name not in self._model.differentiable or not info.torch.is_floating_point:
            raise popart_exception(f"there is no {id!r}: no gradient of the loss {self._model.loss!r} reaches {name!r}")
        return info

    def tensors(self) -> Tensors:
        """Add the optimizer's state and, as in PopART, the gradient accumulators, which are zero between updates."""
        weights = self._program.weights()
        zeros = {prefixes.ACCUMULATOR + name: x.new_zeros(()).expand(x.shape) for name, x in weights.items()}
        tensors = self._program.tensors | zeros | self._optimizer.state()
        return {id: tensor for id, tensor in tensors.items() if id not in self.not_transferred}

    def upload(self, tensors: Tensors) -> None:
        super().upload(tensors)
        for name, tensor in self._optimizer.state().items():
            if name not in self.not_transferred:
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
