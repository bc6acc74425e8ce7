"""The passes over a traced graph, in order."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import native, nodes, norm
from treadle.engine.compile.kernels.fusion import FUSIONS
from treadle.engine.compile.kernels.lowering import LOWERINGS

aten = torch.ops.aten

_FORMULAS = norm.moments, norm.affine, norm.gradient_sums, norm.input_gradient
_OUT_OF_PLACE = {aten.add_.Tensor: aten.add.Tensor, aten.relu_.default: aten.relu.default}


def rewrite(module: fx.GraphModule) -> None:
    """Put the native operators into a graph from `make_fx`, if this machine runs them, and inline the formulas left."""
    graph = module.graph
    if _has_work(graph) and native.available():
        _apply(graph, [(target, _out_of_place) for target in _OUT_OF_PLACE])
        writes = nodes.writes_to_images(graph)  # A lowered node no longer shares its fake memory with its views.
        _apply(graph, LOWERINGS.items())
        if not writes:
            _apply(graph, FUSIONS)
        # That operator's schema does not say that it moves the statistics.
        graph.eliminate_dead_code(lambda node: node.is_impure() or node.target is aten.native_batch_norm.default)
    _apply(graph, [(target, _inline) for target in _FORMULAS])
    module.recompile()


def _has_work(graph: fx.Graph) -> bool:
    described = all("val" in node.meta for node in graph.find_nodes(op="placeholder"))
    return described and any(node.target in LOWERINGS and nodes.is_images(node.args[0]) for node in graph.nodes)


def _apply(graph: fx.Graph, rules: Iterable[tuple[Any, Callable[[fx.Node], None]]]) -> None:
    for target, rule in rules:
        for node in [node for node in graph.nodes if node.target is target]:
            with graph.inserting_before(node):
                rule(node)


def _out_of_place(node: Any) -> None:
    """Undo a module's `out += shortcut` or `ReLU(inplace=True)` on a new tensor that nothing else has seen."""
    changed = node.args[0]
    fresh = changed.target in (norm.affine, aten.add.Tensor, aten.convolution.default) and len(changed.users) == 1
    if fresh and all(map(nodes.is_images, node.args)):
        node.target = _OUT_OF_PLACE[node.target]


def _inline(node: Any) -> None:
    node.target = node.target.overloadpacket.inline
