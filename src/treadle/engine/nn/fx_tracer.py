"""A torch.fx tracer for the `forward` of modules that have a pipeline split inside them.

Plain torch.fx records only calls on traced values, so it loses grad mode, autocast, a custom backward and the in-place
effect of `+=`. This tracer records those too, and raises for code that a graph cannot reproduce.
"""

import builtins
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from treadle.engine.core import pytree
from treadle.engine.nn.torch_internals import BACKWARD_CLASS, buffer_table, has_backward_hook

_IN_PLACE = "iadd iand ifloordiv ilshift imatmul imod imul ior ipow irshift isub itruediv ixor setitem"
_METADATA = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point"}
_A_TENSOR = torch.empty(0)


class Modes(NamedTuple):
    """The grad and autocast modes, which a `forward` may change. Each fx node records its own in `meta["modes"]`."""

    inference: bool
    grad: bool
    device: str
    autocast: bool
    dtype: torch.dtype

    @classmethod
    def now(cls, device: str) -> "Modes":
        autocast = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        return cls(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), device, *autocast)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            torch.autocast(self.device, self.dtype, self.autocast, cache_enabled=False),
        ):
            yield


class AssumptionFailed(Exception):
    """At run time, an `isinstance` or `hasattr` has a different answer from the one assumed while tracing."""


class Tracer(fx.Tracer):
    """Traces into the modules in `traced`, a map from module to name. Any other module is a leaf."""

    proxy_buffer_attributes = True

    def __init__(self, root: nn.Module, traced: Mapping[nn.Module, str], inputs: int, device: str) -> None:
        super().__init__()
        self.root = root
        self.current_module = ""
        """The name of the innermost module being traced. After an error, that is the one at fault."""
        self._known = set(root.modules())
        self._traced = traced
        self._inputs = inputs
        self._device = device

    def run(self) -> fx.Graph:
        with ExitStack() as stack:
            stack.enter_context(_forbid_buffer_assignment(self.root))
            stack.enter_context(_record_autograd_functions(self))
            for builtin in (isinstance, hasattr):
                stack.enter_context(patch.object(builtins, builtin.__name__, partial(_answer_as_tensor, builtin)))
            stack.enter_context(_RecordTensorCalls(self))
            return self.trace(self.root)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        inputs = (self.create_proxy("placeholder", f"input_{index}", (), {}) for index in range(self._inputs))
        return root_fn, [self.root, *inputs]

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["modes"] = Modes.now(self._device)
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            # Match weights by identity: when compiling they are fake tensors, which fx would store as constants.
            for name, weight in self.root.named_parameters():
                if weight is a:
                    return self.create_node("get_attr", name, (), {})
        return super().create_arg(a)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        return super().getattr(attr, attr_val, {})  # No cache: a submodule may replace its buffer between reads.

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m not in self._traced

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # fx intercepts every module call in the process, even on the infeed's thread, so let unrelated ones run.
        if m not in self._known:
            return forward(*args, **kwargs)
        outer, self.current_module = self.current_module, self._traced.get(m, self.current_module)
        if m in self._traced and has_backward_hook(m):
            raise RuntimeError("it has a backward hook")
        output = super().call_module(m, forward, args, kwargs)
        self.current_module = outer
        return output


class _Proxy(fx.Proxy):
    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("tracer", "node", "root", "attr", "_node"):
            raise RuntimeError(f"it assigns to a tensor's .{name}")
        super().__setattr__(name, value)

    def _record(self, function: Callable[..., Any], *args: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, *args), {})


for _name in _IN_PLACE.split():
    setattr(_Proxy, f"__{_name}__", partialmethod(_Proxy._record, getattr(operator, _name)))


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


class _RecordTensorCalls(TorchFunctionMode):
    """Records tensor factories and calls on real tensors, which fx would run once and store as constants."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = pytree.tree_leaves((args, kwargs))
        if func.__name__ in _METADATA or not any(isinstance(leaf, (Tensor, fx.Proxy)) for leaf in leaves):
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor):
                return result
        return self._tracer.create_proxy("call_function", func, args, kwargs)


@contextmanager
def _record_autograd_functions(tracer: Tracer) -> Iterator[None]:
    """In the block, record each call of an autograd Function on this thread as one node, so that its backward is kept.

    Patching `apply` would not work: it is C++ from torch 2.14, and models keep references to it from import time. So
    this intercepts what `apply` reads from the class. It reads `_backward_cls` first, and there the grad mode is noted.
    Then it turns gradients off and reads `forward`, and gets a function that records the node.
    """
    thread, base = threading.get_ident(), torch.autograd.Function
    grad_before: dict[type, bool] = {}

    def has_setup_context(function: type) -> bool:
        return type.__getattribute__(function, "setup_context") is not type.__getattribute__(base, "setup_context")

    def record(function: type, grad: bool, *args: Any, **kwargs: Any) -> fx.Proxy:
        apply = vars(base)["apply"].__get__(None, function)  # The base's, as any override has already run.
        inputs = args if has_setup_context(function) else args[1:]  # An old-style `forward` takes `ctx` first.
        with torch.set_grad_enabled(grad):
            return tracer.create_proxy("call_function", apply, inputs, kwargs)

    def look_up(function: type, name: str) -> Any:
        if threading.get_ident() == thread:
            if name == BACKWARD_CLASS:
                grad_before[function] = torch.is_grad_enabled()
            elif name == "forward" and function in grad_before:
                return partial(record, function, grad_before.pop(function))
            elif name == "setup_context" and has_setup_context(function):
                return lambda context, inputs, output: None
        return type.__getattribute__(function, name)

    with patch.object(type(base), "__getattribute__", look_up):
        yield


def _answer_as_tensor(builtin: Callable[[Any, Any], bool], value: Any, argument: Any) -> bool:
    """Answer `isinstance` or `hasattr` on a proxy as if it were a tensor, and add a run-time check to the graph."""
    if type(value) not in (_Proxy, _Attribute):
        return builtin(value, argument)
    if sys._getframe(1).f_globals.get("__name__", "").startswith(("torch.", "treadle.engine.")):
        return builtin(value, argument)
    answer = builtin(_A_TENSOR, argument)

    def check(real: Any) -> None:
        if builtin(real, argument) != answer:
            raise AssumptionFailed(
                f"it calls {builtin.__name__} on a {type(real).__name__}, where a trace assumes a tensor"
            )

    value._record(check)
    return answer


@contextmanager
def _forbid_buffer_assignment(root: nn.Module) -> Iterator[None]:
    """Undo any assignment to a buffer in the block, and raise if there was one."""
    before, assigned = [(table, dict(table)) for table in map(buffer_table, root.modules())], []
    try:
        yield
    finally:
        for table, old in before:
            assigned += [key for key in table if table[key] is not old.get(key)]
            table.clear()
            table.update(old)
    if assigned:
        raise RuntimeError(f"it assigns to the buffer {assigned[0]}, where a trace needs a method like copy_ or add_")
