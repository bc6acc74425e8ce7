"""Folds batch norm and constants, and drops needless transposes, leaving standard ONNX operators."""

from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from treadle.vision.networks.onnx_export import LOGITS

_ELEMENTWISE = ("Relu", "Clip", "LeakyRelu", "Elu", "Gelu", "HardSwish", "Sigmoid", "Tanh")
_TO_CHANNELS_LAST = [0, 2, 3, 1]


def simplified(model: ModelProto, scratch: Path) -> ModelProto:
    """Run ONNX Runtime's basic optimisations, which do not depend on the hardware. This may change `model`."""
    outputs = len(model.graph.output)
    if any(LOGITS in node.output for node in model.graph.node):  # As an output, it keeps its name.
        model.graph.output.append(helper.make_tensor_value_info(LOGITS, TensorProto.FLOAT, None))
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path := scratch / "simplified.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False)
    result = onnx.load(path)
    del result.graph.output[outputs:]
    del result.opset_import[:]  # ONNX Runtime lists every domain that it knows, which other runtimes refuse.
    result.opset_import.extend(model.opset_import)
    _pool_channels_first(result.graph)
    for node in result.graph.node:  # PyTorch's exporters put stack traces there, with the paths of their machine.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    computed = {name for node in result.graph.node for name in node.output}
    shapes = [value for value in result.graph.value_info if value.name in computed]
    del result.graph.value_info[:]
    result.graph.value_info.extend(shapes)
    return result


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Fatal only: errors also arrive as exceptions.
    return options


def _pool_channels_first(graph: GraphProto) -> None:
    """Drop the Transpose before a Keras model's global average pooling, which ONNX Runtime leaves."""
    producers = {name: node for node in graph.node for name in node.output}
    uses = Counter([*(name for node in graph.node for name in node.input), *(value.name for value in graph.output)])
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for mean in [node for node in graph.node if node.op_type == "ReduceMean" and node.input[-1] in stored]:
        if numpy_helper.to_array(stored[mean.input[1]]).tolist() != [1, 2] or _attribute(mean, "keepdims") != 0:
            continue
        chain = [mean]
        while uses[name := chain[-1].input[0]] == 1 and name in producers:
            chain.append(producers[name])
            if chain[-1].op_type not in _ELEMENTWISE:
                break
        if chain[-1].op_type != "Transpose" or _attribute(chain[-1], "perm") != _TO_CHANNELS_LAST:
            continue
        for value in [value for value in graph.value_info if any(value.name in x.output for x in chain[1:])]:
            graph.value_info.remove(value)
        chain[-2].input[0] = chain[-1].input[0]
        graph.node.remove(chain[-1])
        if uses[mean.input[1]] == 1:
            graph.initializer.remove(stored[mean.input[1]])
        mean.input[1] = f"{mean.output[0]}.axes"
        graph.initializer.append(helper.make_tensor(mean.input[1], TensorProto.INT64, [2], [2, 3]))


def _attribute(node: NodeProto, name: str) -> object:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), None)
