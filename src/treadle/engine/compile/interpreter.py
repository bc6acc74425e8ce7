"""Runs a traced graph operator by operator. That needs no compiler and no wait, and keeps the native kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from treadle.engine.compile import torch_internals

aten = torch.ops.aten


def interpret(module: fx.GraphModule) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    graph = module.graph
    written = [node.args[0] for node in graph.nodes if torch_internals.is_mutating(node.target)]
    storages = {node.meta["val"].untyped_storage() for node in written if isinstance(node, fx.Node)}
    for node in list(graph.nodes):
        if node.target is aten.detach.default and not any(user.op == "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target is aten.view.default and node.meta["val"].untyped_storage() not in storages:
            node.target = aten.reshape.default  # A real tensor may have other strides than the trace's fake one.
    graph.eliminate_dead_code(lambda node: node.is_impure() or node.target is aten.native_batch_norm.default)
    module.recompile()
    forward, (set_grad_enabled, is_autocast_enabled) = module.forward, torch_internals.grad_and_autocast_switches()

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        enabled = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            if not is_autocast_enabled():
                return forward(*tensors)
            with torch.autocast(tensors[0].device.type, enabled=False):  # The graph already has its casts.
                return forward(*tensors)
        finally:
            set_grad_enabled(enabled)

    return run
