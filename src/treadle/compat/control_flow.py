"""`tf.function` and control flow, which run as plain Python here; also `tf.nest`, `tf.print` and no-op scopes."""

import functools
import inspect
import logging
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import optree
import torch
from keras import tree

from treadle.compat import seeds
from treadle.compat.dataset import Dataset, DatasetIterator
from treadle.compat.names import HINTS, export, provide, provide_from
from treadle.compat.tensors import convert, convert_to_spec, is_tensor
from treadle.compat.tracing import Trace
from treadle.errors import UnsupportedError, did_you_mean

FUNCTION_HINTS = HINTS["tf.function"] = (
    *("autograph", "experimental_autograph_options", "experimental_compile", "experimental_follow_type_hints"),
    *("experimental_relax_shapes", "jit_compile"),
)

provide("2.6.3", "tf.__version__", "tf.version.VERSION")  # The TensorFlow version in Graphcore's last release.
provide(lambda: True, "tf.executing_eagerly")
provide(lambda: logging.getLogger("tensorflow"), "tf.get_logger")
provide_from(tree, ("flatten", "is_nested", "map_structure", "pack_sequence_as"), "tf.nest")


_eager = False


@export("tf.config.run_functions_eagerly")
def run_functions_eagerly(run_eagerly: bool) -> None:
    global _eager
    _eager = run_eagerly


@export("tf.function")
def function(func: Callable[..., Any] | None = None, input_signature: Any = None, **hints: Any) -> Any:
    """Wrap `func` to convert its array arguments and results to tensors. `func` runs every time, through a `Trace`."""
    for name in hints.keys() - set(FUNCTION_HINTS):
        raise UnsupportedError(f"tf.function does not support {name}{did_you_mean(name, FUNCTION_HINTS)}")
    if func is None:
        return functools.partial(function, input_signature=input_signature)

    traces: dict[Hashable, Trace] = {}

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        if input_signature is not None:
            args, kwargs = _apply_signature(func, input_signature, args, kwargs)
        args, kwargs = tuple(map(_to_tensors, args)), {name: _to_tensors(value) for name, value in kwargs.items()}
        arguments: Any = [args, kwargs]
        leaves, structure = optree.tree_flatten(arguments)
        key = structure, *(_trace_key(leaf, any_shape=input_signature is not None) for leaf in leaves)
        if key not in traces:
            traces[key] = Trace(func, "a tf.function")
        with seeds.graph_mode(not _eager):
            result = (func if _eager else traces[key])(*args, **kwargs)
        return tree.map_structure(_convert_result, result)

    return call


def _trace_key(argument: Any, *, any_shape: bool) -> Hashable:
    """Return what TensorFlow compares to decide whether a call needs a new trace."""
    if isinstance(argument, torch.Tensor):
        return None if any_shape else (argument.dtype, argument.shape)
    if isinstance(argument, (Dataset, DatasetIterator)):
        return type(argument)
    return argument if isinstance(argument, (int, float, str)) else _Identity(argument)


class _Identity:
    """Equal for the same object. It does not keep the object alive, so a later one can have the same `id`."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        try:
            self._get: Callable[[], Any] = weakref.ref(value)
        except TypeError:
            self._get = lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._get() is other._get()


def _apply_signature(func: Callable[..., Any], specs: Sequence[Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    bound = inspect.signature(func).bind(*args, **kwargs)
    start = int(next(iter(bound.arguments), "") == "self")
    values = bound.args[start : start + len(specs)]
    pairs = zip(values, specs, strict=False)
    converted = [tree.map_structure_up_to(spec, convert_to_spec, value, spec) for value, spec in pairs]
    return (*bound.args[:start], *converted, *bound.args[start + len(specs) :]), bound.kwargs


def _to_tensors(value: Any) -> Any:
    """Convert NumPy leaves to tensors. A structure that has none is returned as is, not copied."""
    if not any(isinstance(leaf, (np.ndarray, np.number)) for leaf in tree.flatten(value)):
        return value
    return tree.map_structure(lambda x: convert(x) if isinstance(x, (np.ndarray, np.number)) else x, value)


def _convert_result(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if torch.is_grad_enabled() else value.detach()
    numeric = is_tensor(value) or isinstance(value, (int, float, np.ndarray, np.number))
    return convert(value).clone() if numeric else value


@export("tf.cond")
def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any], name: str | None = None) -> Any:
    return true_fn() if (convert(pred) if is_tensor(pred) else pred) else false_fn()


@export("tf.while_loop")
def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Any, *, maximum_iterations: int | None = None
) -> Any:
    values, count = tree.map_structure(convert, loop_vars), 0
    while (maximum_iterations is None or count < maximum_iterations) and cond(*values):
        values, count = tree.pack_sequence_as(loop_vars, tree.flatten(body(*values))), count + 1
    return values


@export("tf.print")
def print_(*inputs: Any, output_stream: Any = None, summarize: int = 3, sep: str = " ", end: str = "\n") -> None:
    printable = tree.map_structure(lambda x: np.asarray(convert(x))[()] if is_tensor(x) else x, inputs)
    with np.printoptions(threshold=sys.maxsize if summarize < 0 else 2 * summarize, edgeitems=max(summarize, 1)):
        print(*printable, sep=sep, end=end, file=output_stream or sys.stderr)


@export("tf.device", "tf.name_scope", "tf.control_dependencies")
def _no_effect(argument: Any) -> AbstractContextManager[Any]:
    """Return a no-op scope, because there is one device, no graph to label, and operations run in program order."""
    return nullcontext(argument)
