"""`GraphCache` compiles a function of tensors once for each input signature, and calls the compiled graph."""

import gc
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from treadle.engine.compile import guards
from treadle.engine.compile.cuda_graphs import CudaGraphRunner
from treadle.engine.compile.inductor import compile_graph
from treadle.engine.compile.torch_internals import has_gradient_hook, known_cause, loading_inductor, pytree, quiet
from treadle.engine.compile.tracing import Trace, find_used_inputs, separate_outputs, tensors_in, trace
from treadle.engine.core import Guarded, RetryPass

log = logging.getLogger("treadle")

MAX_GRAPHS = 4
"""The limit on compilations of one function. Data whose shape keeps changing would otherwise recompile forever."""


class Graph(NamedTuple):
    run: Callable[[list[Tensor], list[Tensor]], Any]
    """Calls the graph with (the tensors of the arguments given to `bind`, the tensors of the remaining arguments)."""
    inputs_used: Sequence[bool]
    """For each tensor that `run` takes, whether the graph reads it."""
    captured_tensors: list[Tensor]
    """Tensors that the function takes from closures, globals or attributes."""


@dataclass
class Compiler:
    """The on/off state that a loop's `GraphCache`s share, so that one failure stops them all and is logged once."""

    cuda_graphs: bool = False
    enabled: bool = False
    failed: bool = False
    busy: bool = False
    wait_for_infeed: Callable[[], None] = lambda: None
    """Called before a trace, so that the data source's use of `random` is not blamed on the traced function."""

    @property
    def active(self) -> bool:
        return self.enabled and not self.failed


class GraphCache:
    """A function that runs compiled while its compiler is active, and eagerly otherwise.

    Arguments and results are pytrees of tensors and plain values. Each combination of tensor shapes, plain values and
    `guarded` values gets its own graph. A failure to compile turns the compiler off, unless the function is `optional`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        description: str,
        compiler: Compiler,
        guarded: Callable[[], Iterable[Guarded]] = list,
        *,
        optional: bool = False,
    ) -> None:
        self._function = function
        self._description = description
        self.compiler = compiler
        self._guarded = guarded
        self._optional = optional
        self._guard_values: object = None
        self._graphs: list[tuple[object, Graph]] = []
        self._may_compile = True

    @property
    def has_graph(self) -> bool:
        return bool(self._graphs)

    def refresh_guards(self, values: object = None) -> None:
        """Re-read the guarded values, which user code may have changed. `values` can supply a fresh snapshot."""
        self._guard_values = values

    def __call__(self, *arguments: Any) -> Any:
        return self.bind()(*arguments)

    def bind(self, *fixed: Any) -> "BoundFunction":
        """Like `functools.partial`. The result is valid until the next `refresh_guards`.

        Bound arguments are not checked on every call, so their tensors must keep their shapes, strides and dtypes.
        """
        return BoundFunction(self, fixed)

    def _find(self, arguments: Sequence[Any]) -> Graph | None:
        if self._guard_values is None:
            self._guard_values = guards.snapshot(self._guarded())
        signature = flatten_with_signature(arguments)[1]

        def cache_key(graph: Graph) -> object:
            return signature, self._guard_values, flatten_with_signature(graph.captured_tensors)[1]

        graph = next((graph for known, graph in self._graphs if known == cache_key(graph)), None)
        if graph is None and self._may_compile:
            graph = self._try_to_compile(arguments)
            if graph is not None:
                self._graphs.append((cache_key(graph), graph))
                gc.collect()  # Inductor leaves large reference cycles, and the step is about to need the memory.
        return graph

    def _try_to_compile(self, arguments: Sequence[Any]) -> Graph | None:
        if len(self._graphs) == MAX_GRAPHS:
            message = "%s has been compiled %d times; with other shapes or Python values it runs uncompiled"
            log.warning(message, self._description, MAX_GRAPHS)
            self._may_compile = False
            return None
        try:
            self.compiler.busy = True
            log.info("compiling %s", self._description)
            with quiet():
                return self._compile(arguments)
        except RetryPass:
            raise
        except Exception as error:
            # If the error is the model's own, the eager call that follows raises it.
            reason = known_cause(error) or (str(error).strip() or type(error).__name__).splitlines()[0]
            log.warning("%s runs uncompiled: %s", self._description, reason)
            log.debug("the compiler's error", exc_info=True)
            self._may_compile = False
            self.compiler.failed = not self._optional
            return None
        finally:
            self.compiler.busy = False

    def _compile(self, arguments: Sequence[Any]) -> Graph:
        module, captured_tensors, (rebuild,) = self._trace(lambda *given: (self._function(*given),), arguments)
        separate_outputs(module)
        tensors = tensors_in(arguments)
        inputs_used = find_used_inputs(module.graph)[: len(tensors)]
        compiled = compile_graph(module, tensors + captured_tensors)
        cuda_graph = CudaGraphRunner(compiled, self._description) if self.compiler.cuda_graphs else None

        def run(fixed: list[Tensor], varying: list[Tensor]) -> Any:
            if cuda_graph and fixed:
                return rebuild(cuda_graph(fixed, varying, captured_tensors))
            return rebuild(compiled(fixed + varying + captured_tensors))

        return Graph(run, inputs_used, captured_tensors)

    def _trace(self, function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> Trace:
        self.compiler.wait_for_infeed()
        with loading_inductor():
            return trace(function, arguments, self._guarded())


class BoundFunction:
    """A `GraphCache` with its first arguments bound. It remembers the graph of its last call."""

    def __init__(self, cache: GraphCache, fixed: Sequence[Any]) -> None:
        self._cache, self._fixed = cache, fixed
        self._signature: object = None
        self.graph: Callable[[list[Tensor]], Any] | None = None
        """The graph that the last call used, if any. Call it with the flattened tensors of same-signature arguments."""
        self.inputs_used: Sequence[bool] = ()

    def __call__(self, *varying: Any) -> Any:
        cache = self._cache
        if not (cache.compiler.active and (cache._may_compile or cache._graphs)):
            self.graph = self._signature = None
        else:
            tensors, signature = flatten_with_signature(varying)
            if signature != self._signature:
                graph = cache._find((*self._fixed, *varying))
                self.graph, self._signature = graph and partial(graph.run, tensors_in(self._fixed)), signature
                self.inputs_used = graph.inputs_used if graph else ()
            if self.graph is not None:
                return self.graph(tensors)
        return cache._function(*self._fixed, *varying)


def flatten_with_signature(arguments: Sequence[Any]) -> tuple[list[Tensor], object]:
    """Return the arguments' tensors, and their signature: structure, plain values, shapes, strides and dtypes."""
    leaves, structure = pytree.tree_flatten(arguments)
    tensors = []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            leaves[index] = leaf.shape, leaf.stride(), leaf.dtype, has_gradient_hook(leaf)
    return tensors, (structure, leaves)
