"""`GraphCache` compiles a function of tensors once for each input signature, and calls the compiled graph."""

import gc
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from treadle.engine.compile.cuda_graphs import CudaGraphRunner
from treadle.engine.compile.dynamo import SideEffect
from treadle.engine.compile.guards import Guard, StockGuards
from treadle.engine.compile.inductor import compile_graph
from treadle.engine.compile.policy import History
from treadle.engine.compile.shapes import Example, examples_for
from treadle.engine.compile.stock import PLAIN, PLAIN_TENSORS
from treadle.engine.compile.torch_internals import known_cause, pytree, quiet
from treadle.engine.compile.tracing import (
    Trace,
    find_used_inputs,
    flatten_with_signature,
    separate_outputs,
    tensors_in,
    trace,
)
from treadle.engine.core import MicroBatch, RetryPass

log = logging.getLogger("treadle")

MAX_SIGNATURES = 4
"""The limit on a function's graphs for one set of Python values. Arguments of any other signature run uncompiled."""
_MAX_GRAPHS = 16
"""Beyond this many, the oldest graph is dropped."""


class Graph(NamedTuple):
    run: Callable[[list[Tensor], list[Tensor]], Any]
    """Calls the graph with (the tensors of the arguments given to `bind`, the tensors of the remaining arguments)."""
    inputs_used: Sequence[bool]
    """For each tensor that `run` takes, whether the graph reads it."""
    captured_tensors: list[Tensor]
    """Tensors that the function takes from closures, globals or attributes."""
    accepts: Callable[[Sequence[Tensor]], bool] | None = None
    """If the graph has symbolic sizes, returns whether it is right for the sizes of these arguments."""


class _Entry(NamedTuple):
    values: object
    signature: object
    captured_signature: object
    graph: Graph

    def matches(self, signature: object) -> bool:
        captured = self.graph.captured_tensors
        return signature == self.signature and flatten_with_signature(captured)[1] == self.captured_signature


class _NotThisCall(Exception):
    """This call runs eagerly, but later ones may not. The message continues "... runs uncompiled"."""


@dataclass
class Compiler:
    """The state that a loop's `GraphCache`s share, so that one failure stops them all and is logged once."""

    cuda_graphs: bool = False
    enabled: bool = False
    inductor: bool = True
    """Whether Inductor may be used. Without it, a graph is interpreted."""
    failed: bool = False
    busy: bool = False
    runs_user_code: bool = True
    """Whether user code, such as a scheduler or a data generator, may run between this execution's updates."""
    updates: Callable[[], int] = int
    """Returns the number of updates so far."""
    wait_for_infeed: Callable[[], Iterable[MicroBatch]] = list
    """Waits until the infeed's thread is idle, so that it cannot disturb a trace. Returns the next micro-batches."""
    histories: dict[str, History] = field(default_factory=dict)
    """By the function's description."""

    @property
    def active(self) -> bool:
        return self.enabled and not self.failed

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs to compile the same graphs, and so to give the same bits."""
        return {description: vars(history) for description, history in self.histories.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.histories.clear()  # Other compilers share this dict.
        self.histories |= {description: History(**fields) for description, fields in saved.items()}


class GraphCache:
    """A function that runs compiled while its compiler is active, and eagerly otherwise.

    Arguments and results are pytrees of tensors and plain values. Each combination of tensor shapes, plain values and
    guarded values gets its own graph, except that the tensors of a `MicroBatch` may have symbolic sizes. A failure to
    compile turns the compiler off, unless the function is `optional`.
    """

    supports_symbolic_sizes = True
    inference = False

    def __init__(
        self,
        function: Callable[..., Any],
        description: str,
        compiler: Compiler,
        guards: StockGuards | None = None,
        *,
        optional: bool = False,
    ) -> None:
        self._function = function
        self._description = description
        self.compiler = compiler
        self._guards = guards or StockGuards()
        self._optional = optional
        self._entries: list[_Entry] = []
        self._seen_values: list[object] = []
        self._may_compile = True
        self._for_inductor = compiler.inductor
        self._symbolic = self.supports_symbolic_sizes
        self._had_side_effect = False
        self._warnings: set[str] = set()

    @property
    def has_graph(self) -> bool:
        return bool(self._entries)

    def __call__(self, *arguments: Any) -> Any:
        return self.bind()(*arguments)

    def bind(self, *fixed: Any) -> "BoundFunction":
        """Like `functools.partial`. The result is valid for one execution.

        Bound arguments are not checked on every call, so their tensors must keep their shapes, strides and dtypes.
        """
        return BoundFunction(self, fixed)

    def _find(self, arguments: Sequence[Any]) -> tuple[Graph, Guard] | None:
        """Return a graph for these arguments, compiling it if need be, or None if this call must run eagerly."""

        @cache
        def before_tracing() -> Iterable[MicroBatch]:
            self.compiler.busy = True
            return self.compiler.wait_for_infeed()

        try:
            return self._find_or_compile(arguments, before_tracing)
        except RetryPass:
            raise
        except _NotThisCall as reason:
            self._warn(str(reason))
        except Exception as error:
            if isinstance(error, SideEffect) and not self._had_side_effect:
                self._had_side_effect = True  # Try once more, after an eager call has filled any caches.
                return None
            # If the error is the model's own, the eager call that follows raises it.
            self._warn(f": {_reason(error)}")
            self._may_compile, self._entries = False, []
            self.compiler.failed |= not self._optional
        finally:
            self.compiler.busy = False
        return None

    def _find_or_compile(
        self, arguments: Sequence[Any], before_tracing: Callable[[], Iterable[MicroBatch]]
    ) -> tuple[Graph, Guard] | None:
        history = self.compiler.histories.setdefault(self._description, History())
        if self._for_inductor != self.compiler.inductor:
            self._for_inductor, self._entries = self.compiler.inductor, []
        self._stop_if_changing(history)
        batches = _micro_batches(arguments)
        constants, examples = _constants_in(batches), self._examples(batches, history, before_tracing)
        traced = _with_examples(arguments, examples)
        guard = self._guards.capture(_micro_batches(traced), before_tracing)
        values, signature = (guard.key, constants), (flatten_with_signature(traced)[1], bool(examples))
        entries = [entry for entry in self._entries if entry.values == values]
        graph = next((entry.graph for entry in entries if entry.matches(signature)), None)
        if graph is None:
            if len(entries) == MAX_SIGNATURES and not self.inference:
                raise _NotThisCall(f" for any kind of input after the first {MAX_SIGNATURES}")
            if not self._worth_compiling(history, values, f"{guard.text}{constants}"):
                return None
            before_tracing()
            if not guard.holds():  # The data source has changed a value meanwhile.
                return None
            if (graph := self._try_to_compile(traced, list(examples.values()))) is None:
                return self._find_or_compile(arguments, before_tracing)
            entry = _Entry(values, signature, flatten_with_signature(graph.captured_tensors)[1], graph)
            self._entries = [entry, *self._entries[: _MAX_GRAPHS - 1]]
            if self.compiler.inductor:  # It leaves large reference cycles, and the step is about to need the memory.
                gc.collect()
        if graph.accepts and not graph.accepts(tensors_in(arguments)):
            raise _NotThisCall(" for sizes that take another path than those that it was traced with, such as 1")
        return graph, guard

    def _examples(
        self, batches: Sequence[MicroBatch], history: History, read_ahead: Callable[[], Iterable[MicroBatch]]
    ) -> dict[int, Example]:
        """Return the stand-ins for a graph with symbolic sizes, or {} for one with fixed shapes."""
        examples = examples_for(batches, history.shapes, read_ahead)
        if self._symbolic or not examples:
            return examples
        # Keep to one graph: that for the fixed shapes if there is one, and otherwise one for the example's.
        differ = any(examples[id(x)].tensor.shape != x.shape for x in tensors_in(batches) if id(x) in examples)
        if differ or any(seen["fixed"] for seen in history.shapes.values()):
            raise _NotThisCall(" for micro-batches of other shapes than the first")
        return {}

    def _worth_compiling(self, history: History, values: object, text: str) -> bool:
        if values not in self._seen_values:
            history.record(self.compiler.updates(), text, first=not self._seen_values)
            self._seen_values = [values, *self._seen_values[: _MAX_GRAPHS - 1]]
            self._stop_if_changing(history)
        return not history.is_unsettled(self.compiler.updates())

    def _stop_if_changing(self, history: History) -> None:
        if history.changes_too_often:
            self._entries, self._seen_values = [], []
            raise _NotThisCall(
                ": its Python values keep changing; keep such a value in a tensor, and change it in place"
            )

    def _try_to_compile(self, arguments: Sequence[Any], examples: Sequence[Example]) -> Graph | None:
        """Return None if it fails with symbolic sizes, which are then not tried again."""
        try:
            with quiet():
                return self._compile(arguments, examples)
        except RetryPass:
            raise
        except Exception as error:
            if not examples:
                raise
            log.info("%s cannot have symbolic sizes: %s", self._description, _reason(error))
            self._symbolic = False
            return None

    def _warn(self, reason: str) -> None:
        if reason not in self._warnings:
            self._warnings.add(reason)
            log.warning("%s runs uncompiled%s", self._description, reason)

    def _compile(self, arguments: Sequence[Any], examples: Sequence[Example]) -> Graph:
        traced = self._trace(lambda *given: (self._function(*given),), arguments, examples)
        module, captured_tensors, (rebuild,), sizes = traced
        separate_outputs(module)
        tensors = tensors_in(arguments)
        inputs_used = find_used_inputs(module.graph)[: len(tensors)]
        compiled = compile_graph(
            module,
            tensors + captured_tensors,
            inductor=self.compiler.inductor,
            symbolic=bool(sizes),
            inference=self.inference,
        )
        cuda_graph = CudaGraphRunner(compiled, self._description) if self.compiler.cuda_graphs and not sizes else None

        def run(fixed: list[Tensor], varying: list[Tensor]) -> Any:
            if cuda_graph and fixed:
                return rebuild(cuda_graph(fixed, varying, captured_tensors))
            return rebuild(compiled(fixed + varying + captured_tensors))

        return Graph(run, inputs_used, captured_tensors, sizes and sizes.guard())

    def _trace(
        self, function: Callable[..., Sequence[Any]], arguments: Sequence[Any], examples: Sequence[Example] = ()
    ) -> Trace:
        log.log(logging.DEBUG if self.inference else logging.INFO, "compiling %s", self._description)
        axes = {id(each.tensor): (each.symbolic, each.varying) for each in examples}
        return trace(function, arguments, axes, inductor=self.compiler.inductor)


class InferenceGraphCache(GraphCache):
    """Interprets an inference pass for fixed shapes. A pass that cannot be traced is no cause for a warning."""

    inference = True

    def __init__(self, function: Callable[..., Any], description: str, training: Compiler, guards: StockGuards) -> None:
        compiler = Compiler(enabled=True, inductor=False, updates=training.updates, histories=training.histories)
        compiler.wait_for_infeed = lambda: training.wait_for_infeed()
        super().__init__(function, description, compiler, guards)

    def call_if_traced(self, *arguments: Any) -> Any:
        """Return the graph's result, or None if there is no graph for these arguments."""
        found = self._find(arguments) if self._may_compile else None
        return found and found[0].run([], tensors_in(arguments))

    def _examples(self, *_: Any) -> dict[int, Example]:
        return {}

    def _warn(self, reason: str) -> None:
        log.debug("%s runs uncompiled%s", self._description, reason)


class BoundFunction:
    """A `GraphCache` with its first arguments bound. It remembers the graph of its last call."""

    def __init__(self, cache: GraphCache, fixed: Sequence[Any]) -> None:
        self._cache, self._fixed = cache, fixed
        self._signature: object = None
        self.graph: Callable[[list[Tensor]], Any] | None = None
        """The graph that the last call used, if any. Call it with the flattened tensors of same-signature arguments."""
        self.guard: Callable[[], bool] | None = None
        """Call this before each reuse of `graph`, which is stale if it returns False. None if nothing can change."""
        self.inputs_used: Sequence[bool] = ()

    def __call__(self, *varying: Any) -> Any:
        cache = self._cache
        if cache.compiler.active and cache._may_compile:
            tensors, signature = flatten_with_signature(varying)
            if self.graph is not None and signature == self._signature and (not self.guard or self.guard()):
                return self.graph(tensors)
            self.graph = None
            if found := cache._find((*self._fixed, *varying)):
                graph, guard = found
                self.graph, self._signature = partial(graph.run, tensors_in(self._fixed)), signature
                self.guard = guard.holds if guard.user_code or cache.compiler.runs_user_code else None
                self.inputs_used = graph.inputs_used
                return self.graph(tensors)
        self.graph = None
        return cache._function(*self._fixed, *varying)


def _micro_batches(arguments: Sequence[Any]) -> list[MicroBatch]:
    groups = (argument for argument in arguments if isinstance(argument, (list, tuple)))
    return [item for group in groups for item in group if isinstance(item, MicroBatch)]


def _with_examples(arguments: Sequence[Any], examples: Mapping[int, Example]) -> Sequence[Any]:
    if not examples:
        return arguments
    return pytree.tree_map_only(Tensor, lambda x: examples[id(x)].tensor if id(x) in examples else x, arguments)


def _constants_in(batches: Sequence[MicroBatch]) -> list[str]:
    """Return the plain values in the micro-batches. They may differ in each, so they count as guarded values."""
    leaves = pytree.tree_leaves([(batch.inputs, batch.target) for batch in batches])
    for leaf in leaves:
        if type(leaf) not in PLAIN_TENSORS and not isinstance(leaf, PLAIN):
            raise _NotThisCall(f" for a batch that holds a {type(leaf).__name__}")
    return sorted({repr(leaf) for leaf in leaves if not isinstance(leaf, Tensor)})


def _reason(error: Exception) -> str:
    log.debug("the compiler's error", exc_info=error)
    return known_cause(error) or (str(error).strip() or type(error).__name__).splitlines()[0]
