"""ONNX's backend interface, which its conformance suite drives."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base
from torch import Tensor

from treadle.engine.core import pytree
from treadle.errors import InputError, UnsupportedError
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.parse import check_supported, parse
from treadle.onnx.tensors import dtype_of, from_numpy, to_numpy
from treadle.onnx.values import Static, Value


class PreparedModel(base.BackendRep):
    def __init__(self, model: ModelProto, device: torch.device) -> None:
        self._graph, stored = parse(model)
        check_supported(self._graph)
        for value in self._graph.declared.values():
            if value.type.tensor_type.elem_type:
                dtype_of(value.type.tensor_type.elem_type)
        self._constants = {name: Static(stored[name].read()) for name in self._graph.captured}
        self._device = device

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take arrays in the graph's order or by name. The outputs can be indexed by position or by name."""
        names = self._graph.inputs
        if isinstance(inputs, Mapping):
            inputs = [inputs[name] for name in names if name in inputs]
        elif isinstance(inputs, np.ndarray):
            inputs = [inputs]
        if len(inputs) != len(names):
            raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), but got {len(inputs)}")
        interp = Interpreter(dict(self._constants), self._device)
        with torch.no_grad():
            results = interp.materialize(interp.call(self._graph, list(map(self._value, inputs))))
        arrays = pytree.tree_map_only(Tensor, lambda tensor: to_numpy(tensor).copy(), results)
        return base.namedtupledict("Outputs", self._graph.outputs)(*arrays)

    def _value(self, data: Any) -> Value:
        if data is None or isinstance(data, list):
            return data and list(map(self._value, data))
        array = onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)
        return from_numpy(array).to(self._device)


class Backend(base.Backend):
    """Runs a model exactly as the file says: each node in its exported mode, and at the declared batch size."""

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise UnsupportedError(f"there is no device {device}")
        return PreparedModel(model, torch.device(device.lower()))

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node, in the opset `opset_version` or else the newest."""
        names = list(filter(None, node.input))
        fed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        infos = [list(map(helper.make_empty_tensor_value_info, filter(None, side))) for side in (fed, node.output)]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", infos[0], infos[1]), opset_imports=[opset])
        return cls.prepare(model, device).run(fed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.partition(":")[0]
        return kind == "CPU" or (kind == "CUDA" and torch.cuda.is_available())
