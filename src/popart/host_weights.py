"""The host's copies of a session's weights and optimizer state."""

import copy
import os
from collections.abc import Collection
from typing import Any

import torch
from onnx import ModelProto, helper

from popart.errors import as_popart_errors, popart_exception, require
from popart.model import Model
from popart.stepio import PyWeightsIO, check_buffer
from popart.tensor_info import TensorInfo
from treadle.engine.core import Tensors
from treadle.errors import did_you_mean
from treadle.onnx import files
from treadle.onnx.tensors import StoredTensor, from_numpy, to_numpy


class HostWeights:
    """Two host copies, as in PopART: `weightsFromHost` uploads `tensors`, and `weightsToHost` fills `_downloaded`."""

    _downloaded: Tensors

    def __init__(self, model: Model, on_device: Tensors, not_transferred: Collection[str], *, constant: bool) -> None:
        self._proto, self._not_transferred = model.proto, not_transferred
        self.download({name: x for name, x in on_device.items() if name not in model.initializers})
        self.tensors = self._downloaded | {id: x for id, x in model.initializers.items() if id not in not_transferred}
        self._constant, self.uploaded = constant, False
        # A saved model's initializers include optimizer state. Check only the shapes, because the dtype may differ.
        for name in on_device.keys() & model.initializers.keys():
            check_same_spec(name, on_device[name], model.initializers[name].to(on_device[name].dtype))
        self._downloaded = dict(self.tensors)

    def download(self, on_device: Tensors) -> None:
        self._downloaded = {name: tensor.detach().to("cpu", copy=True) for name, tensor in on_device.items()}

    def read(self, io: PyWeightsIO) -> None:
        self._check(io, output=True)
        for name, array in io.weights.items():
            array.reshape(-1)[:] = to_numpy(self._downloaded[name]).reshape(-1)

    def write(self, io: PyWeightsIO) -> None:
        self._require_not_constant("writeWeights")
        self._check(io, output=False)
        for name, array in io.weights.items():
            self.tensors[name] = from_numpy(array).reshape(self.tensors[name].shape).to(self.tensors[name].dtype)

    def reset(self, model: ModelProto, ignore_unknown: bool) -> None:
        self._require_not_constant("resetHostWeights")
        new = {}
        for tensor in model.graph.initializer:
            if tensor.name in self.tensors:
                with as_popart_errors():
                    new[tensor.name] = StoredTensor(tensor.name, tensor).read()
                check_same_spec(tensor.name, self.tensors[tensor.name], new[tensor.name])
            elif not ignore_unknown and tensor.name not in self._not_transferred:
                hint = did_you_mean(tensor.name, self.tensors)
                raise popart_exception(f"resetHostWeights: the session has no weight {tensor.name!r}{hint}")
        self.tensors |= new
        self.uploaded = False

    def save(self, path: str | os.PathLike[str]) -> None:
        """Adopt the last download as the host's weights, and save the model with them."""
        self.tensors = dict(self._downloaded)
        model, rest = copy.deepcopy(self._proto), dict(self.tensors)
        # Drop what the session was loaded with and has not downloaded, because it no longer goes with the weights.
        entries: Any
        for entries in model.graph.initializer, model.graph.input:
            for index in reversed([i for i, entry in enumerate(entries) if entry.name in self._not_transferred]):
                del entries[index]
        for tensor in model.graph.initializer:
            StoredTensor(tensor.name, tensor).write(rest.pop(tensor.name))
        for name, values in rest.items():
            info = TensorInfo(values.dtype, values.shape)
            flat = to_numpy(values).reshape(-1)
            model.graph.initializer.append(helper.make_tensor(name, info.code, info.shape(), flat))
            model.graph.input.append(helper.make_tensor_value_info(name, info.code, info.shape()))
        too_large = sum(tensor.nbytes for tensor in self.tensors.values()) > files.MAX_FILE_BYTES * 0.9
        files.write(files.File(model, external=too_large), path)

    def _check(self, io: PyWeightsIO, *, output: bool) -> None:
        require("weightsIo", io, PyWeightsIO)
        for name, array in io.weights.items():
            if name not in self.tensors:
                raise popart_exception(f"the session has no weight {name!r}{did_you_mean(name, self.tensors)}")
            tensor = self.tensors[name]
            check_buffer(array, f"the weight {name!r}", TensorInfo(tensor.dtype, tensor.shape), output=output)

    def _require_not_constant(self, method: str) -> None:
        if self._constant:
            raise popart_exception(f"{method} needs constantWeights to be off in an inference session")


def check_same_spec(name: str, current: torch.Tensor, loaded: torch.Tensor) -> None:
    if (current.dtype, current.shape) != (loaded.dtype, loaded.shape):
        expected, found = (TensorInfo(x.dtype, x.shape) for x in (current, loaded))
        raise popart_exception(f"{name!r} is {expected} in the session, but {found} in the model")
