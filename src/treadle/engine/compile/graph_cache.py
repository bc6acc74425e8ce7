"""Captures a function of tensors as a graph, and runs the compiled graph in its place."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import _cxx_pytree as pytree

from treadle.engine.compile import guards
from treadle.engine.compile.cuda_graphs import CudaGraphRunner
from treadle.engine.compile.inductor import compile_graph, warming_up
from treadle.engine.compile.tracing import Trace, inputs_read, separate_outputs, tensors_in, trace
from treadle.engine.core import Guarded, RetryPass

log = logging.getLogger("treadle")

MAX_GRAPHS = 4
"""Compilations of one function. Data whose shape keeps changing would otherwise compile for ever."""


class Graph(NamedTuple):
    run: Callable[[list[Tensor], list[Tensor]], Any]
    """Takes the tensors of the fixed arguments and of the others."""
    reads: Sequence[bool]
    """Whether each of those tensors matters."""
    captured_tensors: list[Tensor]
    """The tensors that the function reaches by itself."""


@dataclass
class Compiler:
    """Whether a loop's captured functions compile. After a failure none does, so one line is logged."""

    cuda_graphs: bool = False
    enabled: bool = False
    failed: bool = False
    busy: bool = False
    pause_others: Callable[[], None] = lambda: None
    """Waits until no other thread of the run is working, so that what a trace sees happen is its own doing."""

    @property
    def active(self) -> bool:
        return self.enabled and not self.failed


class GraphCache:
    """A function that runs compiled while its compiler is active, and as it is otherwise.

    Arguments and results are nests of tensors and plain values. Each combination of tensor shapes, plain
    values and `watched` values gets a graph of its own. If it cannot be compiled, neither are the
    compiler's other functions, unless this one is `optional`.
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
        self._compiler = compiler
        self._guarded = guarded
        self._optional = optional
        self._settings: object = None
        self._graphs: list[tuple[object, Graph]] = []
        self._open = True

    @property
    def has_graph(self) -> bool:
        return bool(self._graphs)

    def refresh_guards(self, settings: object = None) -> None:
        """Note that the user's code has run, and may have changed a watched value. A caller may have the `settings`."""
        self._settings = settings

    def __call__(self, *arguments: Any) -> Any:
        return self.bind()(*arguments)

    def bind(self, *fixed: Any) -> "BoundFunction":
        """Return the function with its first arguments filled in, for use until the next `look_again`.

        Those are examined once and not on every call, so their tensors must keep their forms.
        """
        return BoundFunction(self, fixed)

    def _find(self, arguments: Sequence[Any]) -> Graph | None:
        if self._settings is None:
            self._settings = guards.snapshot(self._guarded())
        signature = flatten_with_signature(arguments)[1]

        def cache_key(graph: Graph) -> object:
            return signature, self._settings, flatten_with_signature(graph.captured_tensors)[1]

        graph = next((graph for known, graph in self._graphs if known == cache_key(graph)), None)
        if graph is None and self._open:
            graph = self._try_to_compile(arguments)
            if graph is not None:
                self._graphs.append((cache_key(graph), graph))
                gc.collect()  # The compiler leaves large cycles, and the step is about to need the memory.
        return graph

    def _try_to_compile(self, arguments: Sequence[Any]) -> Graph | None:
        if len(self._graphs) == MAX_GRAPHS:
            log.warning(
                "%s has %d compiled forms; with other shapes or Python values it runs uncompiled",
                self._description,
                MAX_GRAPHS,
            )
            self._open = False
            return None
        try:
            self._compiler.busy = True
            log.info("compiling %s", self._description)
            with _quiet():
                return self._compile(arguments)
        except RetryPass:
            raise
        except Exception as error:
            # If the fault is the model's, running it as it is raises the real error.
            log.warning("%s runs uncompiled: %s", self._description, _reason(error))
            log.debug("the compiler's error", exc_info=True)
            self._open = False
            self._compiler.failed = not self._optional
            return None
        finally:
            self._compiler.busy = False

    def _compile(self, arguments: Sequence[Any]) -> Graph:
        module, captured_tensors, (rebuild,) = self._trace(lambda *given: (self._function(*given),), arguments)
        separate_outputs(module)
        tensors = tensors_in(arguments)
        reads, compiled = inputs_read(module.graph)[: len(tensors)], compile_graph(module, tensors + captured_tensors)
        replayed = CudaGraphRunner(compiled, self._description) if self._compiler.cuda_graphs else None

        def run(fixed: list[Tensor], varying: list[Tensor]) -> Any:
            if replayed and fixed:
                return rebuild(replayed(fixed, varying, captured_tensors))
            return rebuild(compiled(fixed + varying + captured_tensors))

        return Graph(run, reads, captured_tensors)

    def _trace(self, function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> Trace:
        self._compiler.pause_others()
        with warming_up():
            return trace(function, arguments, self._guarded())


class BoundFunction:
    """A captured function with its first arguments. It remembers the graph of its last call."""

    def __init__(self, captured: GraphCache, fixed: Sequence[Any]) -> None:
        self._captured, self._fixed = captured, fixed
        self._signature: object = None
        self.graph: Callable[[list[Tensor]], Any] | None = None
        """The graph that the last call ran, if any. It takes the tensors of other arguments of the same form."""
        self.reads: Sequence[bool] = ()

    def __call__(self, *varying: Any) -> Any:
        captured = self._captured
        if not (captured._compiler.active and (captured._open or captured._graphs)):
            self.graph = self._signature = None
        else:
            tensors, signature = flatten_with_signature(varying)
            if signature != self._signature:
                graph = captured._find((*self._fixed, *varying))
                self.graph, self._signature = graph and partial(graph.run, tensors_in(self._fixed)), signature
                self.reads = graph.reads if graph else ()
            if self.graph is not None:
                return self.graph(tensors)
        return captured._function(*self._fixed, *varying)


def flatten_with_signature(arguments: Sequence[Any]) -> tuple[list[Tensor], object]:
    """Return the tensors, and all else about the arguments that a graph depends on."""
    leaves, structure = pytree.tree_flatten(arguments)
    tensors = []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            leaves[index] = leaf.shape, leaf.stride(), leaf.dtype, not leaf._backward_hooks
    return tensors, (structure, leaves)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the warnings and the logged tracebacks of torch's internals."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = disabled


def _reason(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"
    if "DataDependent" in text or "DynamicOutputShape" in text or "_local_scalar_dense" in text:
        return "its control flow or shapes depend on the values of tensors"
    if "InvalidCxxCompiler" in text:
        return "no C++ compiler was found; install g++, or set CXX"
    return (str(error).strip() or type(error).__name__).splitlines()[0]
