"""Compiles a traced graph with Inductor, and calls the result with little Python in between."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile import torch_internals
from treadle.engine.compile.interpreter import interpret
from treadle.engine.compile.kernels import inline_composites, is_mostly_native, rewrite
from treadle.engine.compile.stock import identical
from treadle.engine.compile.tracing import empty_like_strided

Compiled = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_CXX = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
# Front ends choose the layout. Inductor would take any 4-D tensor for NCHW, and transpose Keras's NHWC ones.
_OPTIONS: dict[str, Any] = {"layout_optimization": False}
# Give each thread at least ATen's grain size. With Inductor's default of 512, waking it takes longer than the work.
_OPTIONS["cpp.min_chunk_size"] = 32768
# Folding `weight + zeros` would return the weight itself, so a later update would change a result that a caller kept.
_OPTIONS["joint_graph_constant_folding"] = False


def can_compile_for(device: torch.device) -> bool:
    """Return whether Inductor has what it needs: a C++ compiler for a CPU, and Triton for a GPU."""
    if device.type == "cpu":
        return shutil.which(os.environ.get("CXX", _CXX)) is not None
    return device.type != "mps" and importlib.util.find_spec("triton") is not None


def why_no_inductor(device: torch.device) -> str:
    if device.type == "cpu":
        return f"no C++ compiler was found; for more speed, install {_CXX} or set CXX"
    return "its Metal backend is a prototype" if device.type == "mps" else "Triton is not installed"


def compile_graph(
    module: torch.fx.GraphModule,
    inputs: Iterable[Tensor],
    *,
    inductor: bool,
    symbolic: bool = False,
    inference: bool = False,
) -> Compiled:
    """Put the native kernels into a graph, and compile the rest if `inductor` is allowed and has something to gain.

    If `symbolic`, the sizes are those of the graph's fake tensors, to whose shape guards Inductor adds its own.
    """
    if not symbolic:
        rewrite(module, inference=inference)
    if not inductor or (not symbolic and is_mostly_native(module.graph)):
        return interpret(module)
    torch_internals.load_inductor()
    if symbolic:
        examples = [node.meta["val"].detach() for node in module.graph.find_nodes(op="placeholder")]
    else:
        inline_composites(module)
        examples = [empty_like_strided(tensor).detach() for tensor in inputs]
    with torch.no_grad(), torch_internals.stopping_compile_workers():
        # Size asserts cost a small model 10%. `GraphCache` checks the inputs, so only extern kernels still need them.
        config = _OPTIONS | {"size_asserts": any(map(torch_internals.is_extern_kernel, module.graph.nodes))}
        return _DirectCall(torch_internals.standalone_compile(module, examples, config, symbolic=symbolic))


class _DirectCall:
    """Calls Inductor's generated code without AOTAutograd's wrappers, which take as long as a small model's kernels.

    The first call goes through the wrappers. If they passed the inputs and outputs along unchanged (they don't when
    they rebuild views), later calls skip them. The wrappers would also bump the version counters of mutated inputs, so
    `UpdateRunner.mark_weights_changed` does that instead.
    """

    def __init__(self, wrapped: Callable[..., Sequence[Tensor]]) -> None:
        self._wrapped = wrapped
        self._generated: Compiled | None = None
        self._constants: list[Tensor] = []
        self._called = False
        self._set_grad_enabled, self._is_autocast_enabled = torch_internals.grad_and_autocast_switches()

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        enabled = torch.is_grad_enabled()
        self._set_grad_enabled(False)
        try:
            if not self._called:
                return self._first_call(tensors)
            if self._generated is None or self._is_autocast_enabled():
                return self._wrapped(*tensors)
            return self._generated([*self._constants, *tensors])
        finally:
            self._set_grad_enabled(enabled)

    def _first_call(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch_internals.recording_inductor_calls() as calls:
            results = self._wrapped(*tensors)
        self._called = True
        for generated, inputs, outputs in calls if len(calls) == 1 else ():
            constants = len(inputs) - len(tensors)  # The graph's constants come first.
            if identical(inputs[constants:], tensors) and identical(outputs, results):
                self._generated, self._constants = generated, inputs[:constants]
        return results
