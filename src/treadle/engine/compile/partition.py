"""Compiles a pipeline stage as two graphs, because its backward pass runs later than its forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from treadle.engine.compile.graph_cache import Graph, GraphCache
from treadle.engine.compile.inductor import Compiled, compile_graph
from treadle.engine.compile.shapes import Example
from treadle.engine.compile.tracing import empty_like_strided


class PartitionedGraphCache(GraphCache):
    """A `GraphCache` for a function that returns (result, backward). `backward` takes the gradients of `result[0]`.

    Forward and backward are traced as one joint graph, which is then partitioned where the backward begins.
    """

    supports_symbolic_sizes = False  # The messages between stages are laid out for one shape.

    def _compile(self, arguments: Sequence[Any], examples: Sequence[Example]) -> Graph:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

        incoming: list[fx.Node] = []
        traced_first: set[fx.Node] = set()

        def joint(*given: Any) -> Any:
            result, run_backward = self._function(*given)
            tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
            traced_first.update(tracer.graph.nodes)
            gradients = [torch.empty_like(tensor) for tensor in result[0]]
            incoming.extend(get_proxy_slot(tensor, tracer).proxy.node for tensor in gradients)
            return result, run_backward(gradients)

        module, captured_tensors, rebuild, _ = self._trace(joint, arguments)
        *nodes, output = (node for node in module.graph.nodes if node.op != "placeholder" and node not in incoming)
        inputs, results = list(module.graph.find_nodes(op="placeholder")), list(output.args[0])
        forward_nodes = [node for node in nodes if node in traced_first]
        backward_nodes = [node for node in nodes if node not in traced_first]
        outputs, grads = results[: rebuild[0].tensors], results[rebuild[0].tensors :]
        needed = {source for node in backward_nodes for source in node.all_input_nodes} | set(grads)
        saved, saved_inputs = ([node for node in some if node in needed] for some in (forward_nodes, inputs))
        forward = self._compiled(module, inputs, forward_nodes, outputs + saved)
        backward = self._compiled(module, saved_inputs + saved + incoming, backward_nodes, grads)
        saved_indices = [inputs.index(node) for node in saved_inputs]

        def run(fixed: list[Tensor], varying: list[Tensor]) -> Any:
            tensors = fixed + varying + captured_tensors
            computed = forward(tensors)

            def run_backward(grad_outputs: Sequence[Tensor]) -> Any:
                strided = [_with_strides_of(_value(node), x) for x, node in zip(grad_outputs, incoming, strict=True)]
                return rebuild[1](backward([*(tensors[i] for i in saved_indices), *computed[len(outputs) :], *strided]))

            return rebuild[0](computed[: len(outputs)]), run_backward

        return Graph(run, [True] * (len(inputs) - len(captured_tensors)), captured_tensors)

    def _compiled(
        self, module: fx.GraphModule, inputs: list[fx.Node], nodes: list[fx.Node], outputs: list[fx.Node]
    ) -> Compiled:
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node, placeholder in copies.items():
            placeholder.meta = node.meta.copy()
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in outputs])
        return compile_graph(fx.GraphModule(module, graph), map(_value, inputs), inductor=self.compiler.inductor)


def _value(node: fx.Node) -> Tensor:
    return node.meta["val"]


def _with_strides_of(example: Tensor, tensor: Tensor) -> Tensor:
    return tensor if tensor.stride() == example.stride() else empty_like_strided(example).copy_(tensor)
