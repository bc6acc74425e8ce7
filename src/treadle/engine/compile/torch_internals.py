"""The private parts of torch that tracing and compiling use.

Most are imported on use, inside `GraphCache`'s attempt to compile. So if a torch version lacks one, only that attempt
fails, and the function runs uncompiled.
"""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import platformdirs
import torch
from torch import Tensor, fx, nn

try:
    from torch.utils import _cxx_pytree as pytree
except ImportError:
    from treadle.engine.core import pytree  # type: ignore[no-redef]

__all__ = ["pytree"]

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_gradient_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def module_hooks(module: nn.Module) -> list[Any]:
    return [hook for table in _MODULE_HOOKS for hook in getattr(module, table).values()]


def non_persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return {name: module._buffers[name] for name in module._non_persistent_buffers_set}


def fake_tensor_mode() -> Any:
    """Return the mode to trace in. Its tensors have no values, so a data-dependent branch raises and isn't baked in."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def known_cause(error: BaseException | None) -> str | None:
    """Return a plain reason for a failure to compile, if the exception's chain shows one of the two usual causes."""
    while error is not None:
        kind = type(error).__name__
        if kind in ("DataDependentOutputException", "DynamicOutputShapeException", "GuardOnDataDependentSymNode"):
            return "its control flow or shapes depend on the values of tensors"
        if kind == "InvalidCxxCompiler":
            return "no C++ compiler was found; install g++, or set CXX"
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def quiet() -> Iterator[None]:
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = disabled


@contextmanager
def loading_inductor() -> Iterator[None]:
    """Import Inductor with a persistent cache, and run its slow probe of the CPU's ISA on a thread during the block."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # On import, torch sets this variable to its default, a temporary folder. So treat that value as unset.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(platformdirs.user_cache_path("treadle") / "inductor")
    from torch._inductor import codecache, cpu_vec_isa  # noqa: F401  # Imported here so that the thread imports nothing.

    with ThreadPoolExecutor(1, "treadle-probe") as thread:
        thread.submit(cpu_vec_isa.pick_vec_isa)  # Any error is raised again when Inductor needs the answer.
        yield
        from torch._inductor import compile_fx  # noqa: F401


def standalone_compile(module: fx.GraphModule, examples: list[Any], config: dict[str, Any]) -> Callable[..., Any]:
    from torch._inductor import standalone_compile

    options = {"config_patches": config}
    return standalone_compile(module, examples, dynamic_shapes="from_example_inputs", options=options)


def is_extern_kernel(node: fx.Node) -> bool:
    """Return whether Inductor runs this node as a library call, whose output strides may not be those it assumed."""
    from torch._inductor.decomposition import decompositions
    from torch._inductor.lowering import fallbacks, lowerings

    if not isinstance(target := node.target, torch._ops.OpOverload):
        return False
    generated = target not in fallbacks and (target in lowerings or target in decompositions)
    return not generated or target.namespace not in ("aten", "prims") or "convolution" in target.name()


def grad_and_autocast_switches() -> tuple[Callable[[bool], None], Callable[[], bool]]:
    """Return a setter of grad mode that is much faster than `torch.no_grad`, and a test for autocast on any device."""
    return torch._C._set_grad_enabled, torch._C._is_any_autocast_enabled


@contextmanager
def recording_inductor_calls() -> Iterator[list[tuple[Any, list[Tensor], list[Tensor]]]]:
    """Collect (generated function, inputs, outputs) for each call of Inductor's code in the block, if torch allows."""
    calls: list[tuple[Any, list[Tensor], list[Tensor]]] = []
    graph_class: Any = getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)
    if graph_class is None:
        yield calls
        return
    call = graph_class.__call__

    def recording(graph: Any, inputs: Sequence[Tensor]) -> Any:
        given = list(inputs)  # Copied, because the call empties the list.
        outputs = call(graph, inputs)
        calls.append((getattr(graph, "current_callable", None), given, list(outputs)))
        return outputs

    with patch.object(graph_class, "__call__", recording):
        yield calls


@contextmanager
def stopping_compile_workers() -> Iterator[None]:
    """After the block, end the threads and processes that Inductor keeps. It starts new ones when it needs them."""
    before = set(threading.enumerate())
    try:
        yield
    except BaseException:
        if utils := sys.modules.get("torch._inductor.utils"):
            utils.clear_caches()  # The caches hold futures that are about to be cancelled.
        raise
    finally:
        if inductor := sys.modules.get("torch._inductor.async_compile"):  # Not imported here, as that takes seconds.
            inductor.shutdown_compile_workers()
            if (pool := inductor.AsyncCompile.pool).cache_info().currsize:
                pool().shutdown(cancel_futures=True)
                pool.cache_clear()
        started: set[Any] = set(threading.enumerate()) - before
        for thread in started:
            if thread.name == "tqdm_monitor":  # Even Inductor's hidden progress bars start this thread.
                thread.exit()
