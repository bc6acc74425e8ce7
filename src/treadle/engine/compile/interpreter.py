"""Runs a traced graph operator by operator. That needs no compiler and no wait, and keeps the native kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from treadle.engine.compile import torch_internals
from treadle.engine.compile.kernels import call_directly

aten = torch.ops.aten

# torch's Python functions take the same arguments as these operators, and are called in less than half the time.
_BINDINGS = {
    **{
        getattr(aten, name).default: getattr(torch, name)
        for name in ("t", "mm", "addmm", "bmm", "relu", "reshape", "permute", "mean", "clone")
    },
    **{getattr(aten, name).Tensor: getattr(torch, name) for name in ("add", "sub", "mul", "div")},
    aten.sum.dim_IntList: torch.sum,
    aten.transpose.int: torch.transpose,
}
_ALIASING = aten.detach.default, aten.t.default, aten.view.default
_NEUTRAL_OPERANDS = {aten.add.Tensor: (0,), aten.div.Scalar: (1,), aten.expand.default: ([],), aten.mean.default: ()}


def interpret(module: fx.GraphModule) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    graph = module.graph
    written = [node.args[0] for node in graph.nodes if torch_internals.is_mutating(node.target)]
    storages = {_storage(node) for node in written if isinstance(node, fx.Node)}
    inputs = {_storage(node) for node in graph.find_nodes(op="placeholder")}
    outputs = {_storage(node) for node in graph.output_node().all_input_nodes}
    for node in [node for node in graph.nodes if node.target in _ALIASING and _storage(node) not in storages]:
        source = node.args[0]
        if node.target is aten.view.default:
            node.target = aten.reshape.default  # A real tensor may have other strides than the trace's fake one.
        elif _storage(node) not in inputs or not any(user.op == "output" for user in node.users):
            if node.target is aten.detach.default:
                node.replace_all_uses_with(source)
            elif source.target is aten.t.default:
                node.replace_all_uses_with(source.args[0])
    for node in graph.nodes:
        same = _same_scalar(node)
        if same and storages.isdisjoint(map(_storage, (node, *node.all_input_nodes))) and _storage(node) not in outputs:
            node.replace_all_uses_with(same)
    graph.eliminate_dead_code(lambda node: node.is_impure() or node.target is aten.native_batch_norm.default)
    call_directly(graph)
    for node in graph.nodes:
        node.target = _BINDINGS.get(node.target, node.target)
    module.recompile()
    forward, (set_grad_enabled, is_autocast_enabled) = module.forward, torch_internals.grad_and_autocast_switches()

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        enabled = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            if not (tensors and is_autocast_enabled()):
                return forward(*tensors)
            with torch.autocast(tensors[0].device.type, enabled=False):  # The graph already has its casts.
                return forward(*tensors)
        finally:
            set_grad_enabled(enabled)

    return run


def _same_scalar(node: Any) -> fx.Node | None:
    """Return an earlier scalar that equals `node`. Scaling a loss and its gradient leaves many such steps."""
    if node.target is aten.mul.Tensor and getattr(node.args[0], "target", None) is aten.ones_like.default:
        source = node.args[1]
    elif node.args and _NEUTRAL_OPERANDS.get(node.target) == node.args[1:]:
        source = node.args[0]
    else:
        return None
    if not isinstance(source, fx.Node) or not isinstance(before := source.meta["val"], Tensor):
        return None
    after = node.meta["val"]
    return (
        source
        if before.ndim == after.ndim == 0 and (before.dtype, before.device) == (after.dtype, after.device)
        else None
    )


def _storage(node: fx.Node) -> object:
    value = node.meta["val"]
    return value.untyped_storage() if isinstance(value, Tensor) and value.layout == torch.strided else None
