"""Runs the lowerings and fusions over a traced graph."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import batch_norm, native, operators, torch_internals
from treadle.engine.compile.kernels.registry import FUNCTIONS
from treadle.engine.compile.kernels.rewriting import in_place, nodes
from treadle.engine.compile.kernels.rewriting.canonical import ACTIVATION_FORMS, NCHW_FORMS
from treadle.engine.compile.kernels.rewriting.fusion import FUSIONS
from treadle.engine.compile.kernels.rewriting.gates import GATE_FUSIONS
from treadle.engine.compile.kernels.rewriting.lowering import BATCH_NORM_LOWERINGS, LOWERINGS
from treadle.engine.compile.kernels.rewriting.transformer_blocks import (
    ATTENTION_LOWERINGS,
    LINEAR_FUSIONS,
    lower_matmul,
)
from treadle.engine.core import tensors_in

aten = torch.ops.aten

_COMPOSITES = batch_norm.moment_sums, batch_norm.affine, batch_norm.gradient_sums, batch_norm.input_gradient
_NATIVE_VECTORS = {
    batch_norm.forward_vectors: operators.forward_vectors,
    batch_norm.backward_vectors: operators.backward_vectors,
}
_MATMULS = aten.mm.default, aten.addmm.default
_NATIVE_SHARE = 4
_MULTIPLIES_PER_ELEMENT = 64
"""BLAS does about this many in the time that an elementwise operator takes for one element."""
_MIN_ELEMENTS_PER_NODE = 50_000
"""With less work than this, the overhead of calling each operator from Python matters, and Inductor removes that."""


def rewrite(module: fx.GraphModule, *, inference: bool = False, quantise: bool = False) -> None:
    """Put the C++ operators into a `make_fx` graph if this CPU suits them. See `algorithms.linear_arithmetic`."""
    graph = module.graph
    if _has_work(graph) and torch_internals.schema(aten.convolution.default) and native.usable_targets():
        in_place.remove_writes(graph)  # Before lowering, whose new fake tensors don't record aliasing.
        matmuls = dict.fromkeys(_MATMULS, partial(lower_matmul, inference=inference, quantise=quantise))
        lowerings = (LOWERINGS | matmuls | ATTENTION_LOWERINGS).items()
        fusions = FUSIONS, NCHW_FORMS, GATE_FUSIONS, LINEAR_FUSIONS
        for rules in (ACTIVATION_FORMS, lowerings, *fusions, BATCH_NORM_LOWERINGS.items()):
            _apply(graph, rules)
            # native_batch_norm updates the running statistics, but its schema does not say so.
            graph.eliminate_dead_code(lambda node: node.is_impure() or node.target is aten.native_batch_norm.default)
    module.recompile()


def is_mostly_native(graph: fx.Graph) -> bool:
    """Return whether so little elementwise work is left outside the kernels and BLAS that Inductor cannot gain."""
    elements = {True: 0, False: 0}
    for node in graph.nodes:
        signature, values = torch_internals.schema(node.target), tensors_in(node.meta.get("val"))
        if node.target in _MATMULS and values[0].is_cpu and values[0].dtype == torch.float32:
            elements[True] += values[0].numel() * len(nodes.fake(node.args[-1])) // _MULTIPLIES_PER_ELEMENT
        elif signature and not any(result.alias_info for result in signature.returns):
            is_native = node.target in FUNCTIONS
            elements[is_native] += sum(value.numel() for value in values)
    return elements[True] > max(_NATIVE_SHARE * elements[False], _MIN_ELEMENTS_PER_NODE * len(graph.nodes))


def inline_composites(module: fx.GraphModule) -> None:
    _apply(module.graph, [(target, _inline) for target in (*_COMPOSITES, *_NATIVE_VECTORS)])
    module.recompile()


def call_directly(graph: fx.Graph) -> None:
    """For a graph that will be interpreted, replace the operators with plain functions, which may reuse a buffer."""
    native_nodes = {node for node in graph.nodes if node.target in FUNCTIONS}
    for node in graph.nodes:
        if node.target is operators.scale_shift_add and _may_overwrite(
            nodes.arguments(node)["other"], node, native_nodes
        ):
            node.target = operators.scale_shift_add_to_other
        elif node.target in _NATIVE_VECTORS and native.target_for(torch.float32):
            sums, *vectors = map(nodes.fake, node.all_input_nodes)
            if sums.is_cpu and all(vector.dtype == torch.float32 for vector in vectors):
                node.target = _NATIVE_VECTORS[node.target]
        else:
            node.target = FUNCTIONS.get(node.target, node.target)


def _may_overwrite(image: Any, reader: fx.Node, native_nodes: set[fx.Node]) -> bool:
    """Return whether an image is a native operator's result that only native operators read, `reader` last."""
    is_result = image is not None and image.target is operator.getitem and image.args[0] in native_nodes
    if not (is_result and len(nodes.results(*image.args)) == 1 and nodes.is_channels_last(nodes.fake(image))):
        return False
    return all(user in native_nodes and user <= reader for user in image.users)


def _has_work(graph: fx.Graph) -> bool:
    has_fakes = all("val" in node.meta for node in graph.find_nodes(op="placeholder"))
    targets = {*LOWERINGS, *_MATMULS, *ATTENTION_LOWERINGS, *_COMPOSITES}
    return has_fakes and any(node.target in targets and nodes.fake(node.args[0]).is_cpu for node in graph.nodes)


def _apply(graph: fx.Graph, rules: Iterable[tuple[Any, Callable[[fx.Node], None]]]) -> None:
    for target, rule in rules:
        for node in [node for node in graph.nodes if node.target is target]:
            with graph.inserting_before(node):
                rule(node)


def _inline(node: Any) -> None:
    node.target = node.target.overloadpacket.inline
