"""Runs the lowerings and fusions over a traced graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import batch_norm, native, nodes, torch_internals
from treadle.engine.compile.kernels.fusion import FUSIONS
from treadle.engine.compile.kernels.lowering import LOWERINGS

aten = torch.ops.aten

_COMPOSITES = batch_norm.moment_sums, batch_norm.affine, batch_norm.gradient_sums, batch_norm.input_gradient
_OUT_OF_PLACE = {aten.add_.Tensor: aten.add.Tensor, aten.relu_.default: aten.relu.default}


def rewrite(module: fx.GraphModule) -> None:
    """Put the C++ operators into a `make_fx` graph if this CPU suits them, then inline each `composite_op` left."""
    graph = module.graph
    if _has_work(graph) and torch_internals.schema(aten.convolution.default) and native.available():
        _apply(graph, [(target, _out_of_place) for target in _OUT_OF_PLACE])
        writes = nodes.writes_to_images(graph)  # Before lowering, whose new fake tensors don't record aliasing.
        _apply(graph, LOWERINGS.items())
        if not writes:
            _apply(graph, FUSIONS)
        # native_batch_norm updates the running statistics, but its schema does not say so.
        graph.eliminate_dead_code(lambda node: node.is_impure() or node.target is aten.native_batch_norm.default)
    _apply(graph, [(target, _inline) for target in _COMPOSITES])
    module.recompile()


def _has_work(graph: fx.Graph) -> bool:
    has_fakes = all("val" in node.meta for node in graph.find_nodes(op="placeholder"))
    return has_fakes and any(node.target in LOWERINGS and nodes.is_images(node.args[0]) for node in graph.nodes)


def _apply(graph: fx.Graph, rules: Iterable[tuple[Any, Callable[[fx.Node], None]]]) -> None:
    for target, rule in rules:
        for node in [node for node in graph.nodes if node.target is target]:
            with graph.inserting_before(node):
                rule(node)


def _out_of_place(node: Any) -> None:
    """Make `out += shortcut` or `ReLU(inplace=True)` out of place, if it changes a new tensor with no other user."""
    mutated = node.args[0]
    fresh = mutated.target in (batch_norm.affine, aten.add.Tensor, aten.convolution.default)
    if fresh and len(mutated.users) == 1 and all(map(nodes.is_images, node.args)):
        node.target = _OUT_OF_PLACE[node.target]


def _inline(node: Any) -> None:
    node.target = node.target.overloadpacket.inline
