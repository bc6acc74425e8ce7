"""Compiles a traced graph with Inductor, and calls the result with little Python in between."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import platformdirs
import torch
from torch import Tensor

from treadle.engine.compile import workers
from treadle.engine.compile.kernels import rewrite
from treadle.engine.compile.tracing import empty_like_strided

Compiled = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# Front ends choose the layout. Inductor would take any 4-D tensor for NCHW, and transpose Keras's NHWC ones.
_OPTIONS: dict[str, Any] = {"layout_optimization": False}
# By default it wakes a thread for 512 elements, which takes longer than the work. This is ATen's own grain.
_OPTIONS["cpp.min_chunk_size"] = 32768
# Folding `weight + zeros` would make the weight itself a result, and callers keep results without copying them.
_OPTIONS["joint_graph_constant_folding"] = False


@contextmanager
def warming_up() -> Iterator[None]:
    """Let Inductor try out the CPU's vector instructions during the block, which takes it seconds of waiting."""
    _use_lasting_cache()
    from torch._inductor import codecache, cpu_vec_isa  # noqa: F401  # The thread is to import nothing.

    with ThreadPoolExecutor(1, "treadle-probe") as thread:
        thread.submit(cpu_vec_isa.pick_vec_isa)  # An error comes again when the answer is needed.
        yield
        from torch._inductor import compile_fx  # noqa: F401


def compile_graph(module: torch.fx.GraphModule, inputs: Iterable[Tensor]) -> Compiled:
    from torch._inductor import standalone_compile

    rewrite(module)
    with torch.no_grad(), workers.shut_down_after():
        examples: list[Any] = [empty_like_strided(tensor).detach() for tensor in inputs]
        # Callers have checked the inputs' forms. Checking them again takes a tenth of a small model's update.
        options = {"config_patches": _OPTIONS | {"size_asserts": any(map(_is_library_call, module.graph.nodes))}}
        return _Direct(standalone_compile(module, examples, dynamic_shapes="from_example_inputs", options=options))


def _is_library_call(node: torch.fx.Node) -> bool:
    """Return whether Inductor has to trust a prediction of the result's strides."""
    from torch._inductor.decomposition import decompositions
    from torch._inductor.lowering import fallbacks, lowerings

    if not isinstance(target := node.target, torch._ops.OpOverload):
        return False
    generated = target not in fallbacks and (target in lowerings or target in decompositions)
    return not generated or target.namespace not in ("aten", "prims") or "convolution" in target.name()


class _Direct:
    """Goes around the wrappers that torch puts on Inductor's code, which take as long as a small model's kernels.

    The first call goes through them. They are left out from then on only if they handed the same tensors in and out,
    which they do not if they have views to rebuild. They would also count changes in place for autograd, which is left
    to the caller.
    """

    def __init__(self, wrapped: Callable[..., Sequence[Tensor]]) -> None:
        self._wrapped = wrapped
        self._inner: Compiled | None = None
        self._constants: list[Tensor] = []
        self._called = False

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            if not self._called:
                return self._first_call(tensors)
            if self._inner is None or torch._C._is_any_autocast_enabled():
                return self._wrapped(*tensors)
            return self._inner([*self._constants, *tensors])
        finally:
            torch._C._set_grad_enabled(enabled)

    def _first_call(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        from torch._inductor.output_code import CompiledFxGraph

        call, seen = CompiledFxGraph.__call__, []

        def noting(graph: Any, inputs: Sequence[Tensor]) -> Any:
            given = list(inputs)  # The call empties the list.
            outputs = call(graph, inputs)
            seen.append((graph, given, list(outputs)))
            return outputs

        CompiledFxGraph.__call__ = noting  # type: ignore[method-assign, assignment]
        try:
            results = self._wrapped(*tensors)
        finally:
            CompiledFxGraph.__call__ = call  # type: ignore[method-assign]
        self._called = True
        for graph, given, outputs in seen if len(seen) == 1 else ():
            first = len(given) - len(tensors)  # The graph's own constants come before.
            if _identical(given[first:], tensors) and _identical(outputs, results):
                self._inner, self._constants = graph.current_callable, given[:first]
        return results


def _identical(some: Sequence[object], others: Sequence[object]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _use_lasting_cache() -> None:
    """Keep Inductor's output in the user's cache folder. Its own default is a temporary one."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch writes its default into this variable on import, so being set does not mean being chosen.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(platformdirs.user_cache_path("treadle") / "inductor")
