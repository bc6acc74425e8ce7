"""Runs a model's inference as a graph in which the weights are constants, for a caller that owns the model.

Whatever follows from the weights alone is computed once: casts, packed weights, and batch norms' scales and shifts.
There are no guards, so the function must read no Python value that changes.
"""

import logging
from collections.abc import Callable, Hashable

from torch import Tensor, fx

from treadle.engine.compile import policy, torch_internals
from treadle.engine.compile.interpreter import interpret
from treadle.engine.compile.kernels import is_never_written, rewrite, usable_targets
from treadle.engine.compile.tracing import trace

log = logging.getLogger("treadle")


class FrozenFunction:
    """Wraps a function from one tensor to another. It runs as it is if treadle's kernels have nothing to gain.

    Args:
        calls: How many calls are planned. The first then runs eagerly, to tell whether the others would repay tracing.
            With None, all are traced, so that no result depends on how many there are.
        quantise: Whether float32 linear layers may multiply in int16.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], calls: int | None, *, quantise: bool = False) -> None:
        self._function, self._calls, self._quantise = function, calls, quantise
        self._traceable: dict[Hashable, bool] = {}
        self._graphs: dict[Hashable, _FrozenGraph] = {}

    def __call__(self, x: Tensor, variant: Hashable = None) -> Tensor:
        """`variant` stands for any setting that changes what the function does."""
        key = variant, x.shape, x.stride(), x.dtype
        if not (x.is_cpu and usable_targets()):
            return self._function(x)
        if self._calls is not None and key not in self._traceable:
            with policy.OpCounter(inference=True) as counter:
                result = self._function(x)
            self._traceable[key] = not self._traceable and policy.repays(counter.passes_to_repay(), 0, self._calls - 1)
            return result
        if self._traceable.get(key, True) and key not in self._graphs:
            try:
                self._graphs[key] = _FrozenGraph(self._function, x, self._quantise)
            except Exception:  # If the error is the model's own, the eager call raises it.
                log.debug("inference runs uncompiled", exc_info=True)
                self._traceable[key] = False
        return self._graphs.get(key, self._function)(x)

    def forget_weights(self) -> None:
        """Drop what was computed from the weights. Call this before they change."""
        for graph in self._graphs.values():
            graph.constants = None


class _FrozenGraph:
    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor, quantise: bool) -> None:
        with torch_internals.quiet():
            module, self._weights, *_ = trace(lambda x: (function(x),), [example], {}, inductor=False, frozen=True)
        rewrite(module, inference=True, quantise=quantise)
        self._prepare, self._run = map(interpret, _split_off_constants(module))
        self.constants: list[Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.constants is None:
            self.constants = [*self._prepare(self._weights)]
        return self._run([x, *self.constants])[0]


def _split_off_constants(module: fx.GraphModule) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Split a graph of (x, *weights) into one from the weights to constants, and one of (x, *constants)."""
    x, *weights = module.graph.find_nodes(op="placeholder")
    constant = dict.fromkeys(weights)
    if not all(map(is_never_written, weights)):
        raise RuntimeError("it changes its weights")
    for node in module.graph.nodes:
        computed = node.op in ("call_function", "get_attr") and not node.is_impure() and is_never_written(node)
        if computed and all(source in constant for source in node.all_input_nodes):
            constant[node] = None
    shared = [node for node in constant if any(user not in constant for user in node.users)]
    rest = [node for node in module.graph.nodes if node not in constant and node.op not in ("placeholder", "output")]
    results = torch_internals.pytree.tree_leaves(module.graph.output_node().args)
    return _subgraph(module, weights, [*constant][len(weights) :], shared), _subgraph(
        module, [x, *shared], rest, results
    )


def _subgraph(
    module: fx.GraphModule, inputs: list[fx.Node], body: list[fx.Node], outputs: list[fx.Node]
) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = node.meta
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(module, graph)
