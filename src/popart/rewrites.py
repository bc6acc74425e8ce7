"""Rewrites of a parsed graph, where PopART's result differs from that of the same nodes in ONNX."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from popart.kernels import DOMAIN
from treadle.onnx import registry
from treadle.onnx.graph import Graph, Node


def crop_transposed_convolutions_at_the_end(graph: Graph) -> None:
    """If `output_shape` leaves an odd number of rows to crop, PopART takes more from the end, as SAME_UPPER does."""
    for node in graph.walk():
        if node.op_type == "ConvTranspose" and node.attributes.get("output_shape"):
            mode = node.attributes["auto_pad"]
            node.attributes["auto_pad"] = mode if mode.startswith("SAME") else "SAME_UPPER"


def softmax_grad_direct(graph: Graph, anchored_gradients: Collection[str]) -> Graph:
    """Apply the pattern SoftMaxGradDirect: give each `Nll` that reads a softmax that softmax's logits too."""
    producers = {name: node for node in graph.walk() for name in node.outputs}

    def rewritten(graph: Graph) -> Graph:
        nodes = []
        for node in graph.nodes:
            if node.subgraphs:
                attributes = {key: rewritten(x) if isinstance(x, Graph) else x for key, x in node.attributes.items()}
                node = replace(node, attributes=attributes)
            elif (node.domain, node.op_type) == (DOMAIN, "Nll") and not node.attributes.get("inputIsLogProbability"):
                node = _with_logits(node, producers, anchored_gradients)
            nodes.append(node)
        return replace(graph, nodes=nodes)

    return rewritten(graph)


def _with_logits(nll: Node, producers: Mapping[str, Node], anchored_gradients: Collection[str]) -> Node:
    # Look through Identity nodes, which `checkpointOutput` and an inlined `call` leave.
    aliases = nll.inputs[:1]
    while (source := producers.get(aliases[-1])) and source.op_type == "Identity":
        aliases.append(source.inputs[0])
    if source is None or (source.domain, source.op_type) != ("", "Softmax"):
        return nll
    attributes = {key: value for key, value in nll.attributes.items() if key != "inputIsLogProbability"} | {
        "axis": source.attributes["axis"],
        "flattens": source.opset < 13,
        "anchored": any(name in anchored_gradients for name in aliases),
    }
    operator = registry.find(DOMAIN, "SoftmaxNll", 1)
    return replace(nll, inputs=[*nll.inputs, source.inputs[0]], attributes=attributes, operator=operator)
