"""Adds `Gaussian.squared_distances` to an ONNX graph, as its second output."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, helper, numpy_helper

from treadle.vision.networks.familiarity import EPSILON, OUTPUT, Familiarity

_PREFIX = "treadle.unfamiliarity."


def append(graph: GraphProto, familiarity: Familiarity) -> None:
    """The graph must end in its head and activation. Only operators that are the same in every opset are used."""
    numbers, gaussian = itertools.count(), familiarity.gaussian()
    head = next(node for node in reversed(graph.node) if node.op_type in ("Gemm", "MatMul"))

    def apply(operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else constant(each) for each in inputs]
        name = f"{_PREFIX}{next(numbers)}"
        graph.node.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def constant(values: NDArray[Any]) -> str:
        graph.initializer.append(numpy_helper.from_array(values, f"{_PREFIX}{next(numbers)}"))
        return graph.initializer[-1].name

    def weighted_squares(x: str, weights: NDArray[Any]) -> str:
        return apply("MatMul", apply("Mul", x, x), weights.astype(np.float32)[:, None])

    # Flatten would not do, since a model's `squeeze()` drops the axis of a batch of one.
    batch = apply("Gather", apply("Shape", graph.input[0].name), np.zeros(1, np.int64))
    rows, ones = apply("Concat", batch, np.array([-1], np.int64), axis=0), np.ones(familiarity.width)
    features = apply("Reshape", apply("Cast", head.input[0], to=TensorProto.FLOAT), rows)
    features = apply("Gather", features, np.arange(familiarity.width, dtype=np.int32), axis=1)
    length = apply("Sqrt", apply("Add", weighted_squares(features, ones), np.array(EPSILON, np.float32)))
    centred = apply("Sub", apply("Div", features, length), gaussian.mean)
    if familiarity.variances:
        axes = apply("Cast", gaussian.axes.astype(np.float16), to=TensorProto.FLOAT)
        along = apply("Gemm", centred, axes, np.zeros(len(gaussian.axes), np.float32), transB=1)
        across = weighted_squares(apply("Sub", centred, apply("MatMul", along, axes)), ones / gaussian.noise)
        distances = apply("Add", weighted_squares(along, 1 / gaussian.variances), across)
    else:
        distances = weighted_squares(centred, ones / gaussian.noise)
    apply("Reshape", distances, np.array([-1], np.int64))
    graph.node[-1].output[0] = OUTPUT
    graph.output.append(helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch"]))
