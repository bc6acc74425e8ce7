"""Small models for the tests, and ONNX Runtime as their oracle."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from treadle.onnx import Backend

onnxruntime.set_default_logger_severity(4)


def runtime(model, inputs):
    """ONNX Runtime's outputs for a proto or a path. `inputs` is a dict of arrays."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if hasattr(model, "graph") else model
    return onnxruntime.InferenceSession(source, options).run(None, inputs)


def one_node(op_type, opset, *inputs, outputs=1, **attributes):
    """Return a model of one node, and its inputs by name. An input that is None is omitted."""
    fed = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(outputs)], **attributes)
    return model_of([node], fed, node.output, opset=opset), fed


def model_of(nodes, inputs, outputs, initializers=None, opset=17, **fields):
    """`inputs` maps each name to an example array, or to a float32 shape in which a string is a symbolic size."""

    def declare(name, spec):
        dtype, shape = (spec.dtype, spec.shape) if isinstance(spec, np.ndarray) else (np.dtype("float32"), spec)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(*item) for item in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (initializers or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10, **fields)


def assert_like_runtime(model, inputs, tolerance=1e-5):
    for ours, theirs in zip(Backend.run_model(model, inputs), runtime(model, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)
