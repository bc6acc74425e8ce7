"""The node test cases that the onnx package generates, and helpers to run them."""

import functools
import warnings

import numpy as np
import torch
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.parser import parse_graph

from tests.onnx_front.models import model_of
from treadle.onnx.interpreter import Interpreter
from treadle.onnx.parse import parse
from treadle.onnx.tensors import from_numpy
from treadle.onnx.values import Static

PLAIN_TYPES = {
    getattr(TensorProto, name)
    for name in ["FLOAT16", "FLOAT", "DOUBLE", "INT8", "INT16", "INT32", "INT64", "UINT8", "BOOL"]
}


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


@functools.cache
def plain_cases():
    """Return the cases in the default domain whose inputs and outputs are all tensors of PLAIN_TYPES."""

    def plain(graph):
        types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        return types <= PLAIN_TYPES and all(node.domain in ("", "ai.onnx") for node in graph.node)

    return {name: case for name, case in all_cases().items() if plain(case.model.graph)}


@functools.cache
def cases_by_operator():
    """The plain cases that have one node, besides constants."""
    found = {}
    for case in plain_cases().values():
        nodes = [node for node in case.model.graph.node if node.op_type != "Constant"]
        if len(nodes) == 1 and "_expanded" not in case.name:
            found.setdefault(nodes[0].op_type, []).append(case)
    return found


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in values]


def as_function(model, inputs, dtype=torch.float32):
    """Return a function of the model's tensor operands, and those operands.

    As in a real export, the sizes, axes and other integers that steer an operator are constants.
    """
    graph, stored = parse(model)
    given = {name: from_numpy(np.asarray(x)) for name, x in zip(graph.inputs, arrays(inputs), strict=True)}
    static = {
        name
        for node in graph.walk()
        for position, name in enumerate(node.inputs)
        if (node.operator.is_python_argument(position) if node.operator else False)
        or (not node.operator and name in given and not given[name].is_floating_point())
    }
    # BitCast reads the bits, so another float type would change its meaning.
    exact = any(node.op_type == "BitCast" for node in graph.walk())
    dtype_map = {} if exact else dict.fromkeys([torch.float16, torch.float32, torch.float64], dtype)
    operands = {name: x.to(dtype_map.get(x.dtype, x.dtype)) for name, x in given.items() if name not in static}
    constants = {name: Static(x) for name, x in given.items()} | {name: Static(x.read()) for name, x in stored.items()}

    def function(*values, **options):
        run = Interpreter(
            constants | dict(zip(operands, values, strict=True)), torch.device("cpu"), dtype_map, **options
        )
        return run.materialize(run.call(graph, [run.values[name] for name in graph.inputs]))

    return function, list(operands.values())


def written(nodes, opset=18, outputs="y", **inputs):
    """Return a model of nodes in ONNX's text format, and its inputs by name."""
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    return model_of(parse_graph(f"g () => () {{ {nodes} }}").node, inputs, outputs.split(), opset=opset), inputs
