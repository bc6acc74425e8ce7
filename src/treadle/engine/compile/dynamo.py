"""Uses Dynamo to prove that user code is pure, and to guard every Python value that it reads.

Dynamo's graph is never run. While its guards hold, the code would perform the same tensor operations again, so the
graph that `make_fx` traced from that code is still right. Code is refused if Dynamo cannot capture it whole, or if
Dynamo would lift, replay or skip something that `make_fx` bakes in.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from treadle.engine.compile import torch_internals
from treadle.engine.compile.stock import PLAIN, PLAIN_TENSORS, identical, package_of

_LIBRARIES = "torch", "treadle", "transformers", "timm", "einops"
"""Packages whose `lru_cache`s hold constants, and whose branches on `is_compiling` do not change the result."""
_UNGUARDED_CALLS = {"is_compiling", "is_dynamo_compiling", "is_torchdynamo_compiling", "numpy"}
"""With these, Dynamo takes another branch than `make_fx`, or keeps a tensor that `make_fx` sees as a constant array."""
_MISSING = object()


class Impure(Exception):
    """The code cannot be replaced by a graph. The message says why."""


class SideEffect(Impure):
    """The code changes a Python value. It may do so only on its first call, to fill a cache."""


class _ExtraGuards:
    """Guards what Dynamo does not: that a key or attribute stays absent, each class's methods, and global hooks."""

    def __init__(self, facts: torch_internals.DynamoFacts) -> None:
        self._assigned = facts.assigned
        self._dicts = [*torch_internals.global_module_hooks(), *_dicts_of(facts.objects)]
        self._keys = _keys(self._dicts)
        # A script keeps gaining globals, so a Python module's new attribute counts only if the code mentions its name.
        words = (word for code in facts.traced_code for word in (*code.co_names, *code.co_consts))
        mentioned = {word for word in words if isinstance(word, str)}
        modules = [item for item in facts.objects if isinstance(item, ModuleType)]
        tables = [vars(module) for module in modules if package_of(module) not in _LIBRARIES]
        self._absent = [(table.keys(), mentioned - table.keys()) for table in tables]
        names = {"forward", *(code.co_name for code in facts.traced_code)}
        members = ((cls, name, getattr(cls, name, None)) for cls in {*map(type, facts.objects)} for name in names)
        self._methods = [member for member in members if isinstance(member[2], (FunctionType, property))]

    def hold(self) -> bool:
        return (
            identical(_keys(self._dicts), self._keys)
            and all(present.isdisjoint(absent) for present, absent in self._absent)
            and all(getattr(cls, name, None) is method for cls, name, method in self._methods)
            and not self.pending_assignments()
        )

    def pending_assignments(self) -> list[tuple[object, str, object]]:
        """Return the (object, attribute, constant) that a call would change. Dynamo does not guard the old value."""
        return [assignment for assignment in self._assigned if not _is_unchanged(assignment)]


@dataclass(frozen=True, eq=False)
class _Trace:
    """One entry of Dynamo's cache."""

    code: str
    extra_guards: _ExtraGuards
    is_number: Sequence[bool]
    """For each input of the graph, whether it is a NumPy scalar, which Dynamo converts anew for each call."""


class Proven(Exception):
    """The trace whose guards hold, and the tensors that it reads. Raised in place of running Dynamo's graph."""

    def __init__(self, trace: _Trace, tensors: Sequence[Tensor]) -> None:
        self.trace = trace
        self._tensors = tensors  # Kept alive, so that no other tensor can get the same `id`.
        self.inputs = [repr(x.item()) if number else id(x) for x, number in zip(tensors, trace.is_number, strict=True)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Proven) and self.trace is other.trace and self.inputs == other.inputs

    __hash__ = Exception.__hash__


class Proof:
    """Dynamo's traces of `function`, which takes no arguments and returns tensors. The function is never called."""

    def __init__(self, function: Callable[[], Sequence[Tensor]]) -> None:
        self._function = function
        self._clear()

    def check(self) -> Proven | None:
        """Return the trace whose guards hold, or None. Never traces."""
        proven = self._reach(self._check_guards)
        return proven if proven and proven.trace.extra_guards.hold() else None

    def prove(self) -> Proven:
        """Trace the function, or raise `Impure`."""
        first = self._trace()
        if not (pending := first.trace.extra_guards.pending_assignments()):
            return first
        # Code may set an attribute on its first call only. If that makes no other difference, set it now.
        with ExitStack() as undo:
            for holder, name, value in pending:
                if hasattr(holder, "__dict__") and isinstance(value, PLAIN):
                    attributes = vars(holder)
                    restore = {name: attributes[name]} if name in attributes else {}
                    undo.callback(attributes.update, restore)
                    undo.callback(attributes.pop, name)
                    attributes[name] = value
            second = self._trace()
            same_graph = first.trace.code == second.trace.code and first.inputs == second.inputs
            if same_graph and second.trace.extra_guards.hold():
                undo.pop_all()
                return second
        raise _side_effect(pending[0][1])

    def _trace(self) -> Proven:
        if stale := self._reach(self._check_guards):
            if stale.trace.extra_guards.hold():
                return stale
            self._clear()
        try:
            with torch_internals.quiet(), torch_internals.dynamo_tracing():
                proven = self._reach(torch.compile(self._entry, backend=_backend, fullgraph=True, dynamic=False))
        except Exception as error:
            refusal = next((cause for cause in torch_internals.causes(error) if isinstance(cause, Impure)), None)
            raise refusal or Impure(torch_internals.dynamo_reason(error)) from None
        if proven is None:
            raise Impure("Dynamo is turned off")
        return proven

    def _clear(self) -> None:
        # Dynamo keeps its cache and its limits on the code object, and puts its graphs in the globals.
        self._entry = FunctionType(_entry.__code__.replace(), dict(globals()))
        self._check_guards = torch_internals.dynamo_run_only(self._entry)

    def _reach(self, entry: Callable[..., object]) -> Proven | None:
        try:
            with torch.enable_grad():
                entry(self._function)
        except Proven as proven:
            return proven.with_traceback(None)
        return None


def _entry(function: Callable[[], Sequence[Tensor]]) -> object:
    return function() if torch.compiler.is_dynamo_compiling() else None


def _backend(module: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., NoReturn]:
    facts = torch_internals.dynamo_facts()
    _check_python(facts)
    _check_graph(module, facts.traced_code)
    is_number = [torch_internals.is_from_numpy(node) for node in module.graph.find_nodes(op="placeholder")]
    for value, number in zip(inputs, is_number, strict=True):
        if type(value) not in PLAIN_TENSORS or (number and isinstance(value, Tensor) and value.ndim):
            raise Impure(f"it computes with a {'numpy array' if number else type(value).__name__}")
    trace = _Trace(module.code, _ExtraGuards(facts), is_number)

    def report(*tensors: Tensor) -> NoReturn:
        raise Proven(trace, tensors)

    return report


def _check_python(facts: torch_internals.DynamoFacts) -> None:
    if facts.draws_random:
        raise Impure("it draws random numbers from Python or NumPy")
    if facts.has_backward_hook:
        raise Impure("it has a hook that runs in the backward pass")
    if any(torch_internals.global_module_hooks()):
        raise Impure("there is a global module hook")
    if facts.changed:
        raise _side_effect(facts.changed[0])
    for function in facts.cached_functions:
        if package_of(function) not in _LIBRARIES:
            raise Impure(f"it calls {function.__name__}, whose cache Dynamo does not see")
    for code in facts.traced_code:
        for name in _UNGUARDED_CALLS.intersection(code.co_names):
            if not _in_library(code):
                raise Impure(f"{code.co_name} calls {name}")


def _side_effect(name: str) -> SideEffect:
    return SideEffect(f"it changes the Python value {'of a closure' if name == 'cell_contents' else name}")


def _check_graph(module: fx.GraphModule, traced_code: Sequence[CodeType]) -> None:
    # Subgraphs, such as an autograd Function's backward, are submodules.
    nodes = [node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes]
    from_inputs: set[fx.Node] = set()
    for node in nodes:
        if node.op == "placeholder" or not from_inputs.isdisjoint(node.all_input_nodes):
            from_inputs.add(node)
        if isinstance(node.meta.get("example_value"), (torch.SymInt, torch.SymFloat, torch.SymBool)):
            raise Impure(torch_internals.DATA_DEPENDENT)
        kind = torch_internals.kind_of_call(node)
        if kind == "sets data":
            raise Impure("it assigns to the .data of a tensor")
        if kind == "numpy" and node in from_inputs:  # On constants, as in `np.sqrt(64)`, it gives a constant.
            raise Impure("it computes with a numpy array")
        if kind == "opaque":
            raise Impure(f"it calls {getattr(node.target, '__name__', node.target)}, which Dynamo does not look into")
    # An ONNX module hides its interpreter from Dynamo, and passes all its state as arguments.
    ours = sum("nonstrict_trace" in code.co_names and _in_library(code) for code in traced_code)
    if sum(torch_internals.kind_of_call(node) == "nonstrict" for node in nodes) > ours:
        raise Impure("it calls a nonstrict_trace function, which Dynamo does not look into")


def _keys(dicts: Iterable[dict[Any, Any]]) -> list[object]:
    return list(itertools.chain.from_iterable(dicts))


def _dicts_of(objects: Iterable[object]) -> Iterator[dict[Any, Any]]:
    """Yield each dict, and each instance's `__dict__`."""
    for item in objects:
        if isinstance(item, dict) and item is not sys.modules:
            yield item
        if not isinstance(item, (Tensor, type, ModuleType)):
            with suppress(AttributeError):
                yield object.__getattribute__(item, "__dict__")


def _is_unchanged(assignment: tuple[object, str, object]) -> bool:
    holder, name, value = assignment
    return isinstance(value, PLAIN) and repr(getattr(holder, name, _MISSING)) == repr(value)


def _in_library(code: CodeType) -> bool:
    folders = (folder for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ()))
    return any(Path(code.co_filename).is_relative_to(folder) for folder in folders)
