"""Replays compiled code as a CUDA graph, so that the host launches all of its kernels in one call."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.engine.compile.inductor import Compiled
from treadle.engine.compile.tracing import empty_like_strided
from treadle.engine.core import foreach_copy

log = logging.getLogger("treadle")

MAX_RECORDINGS = 4
"""The limit on captures of one graph, because each synchronises the device. A reallocated tensor forces a new one."""


def record(device: torch.device, work: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Capture `work` without running it. Return the function that replays it, and its static output tensors."""
    # The outer `stream` restores the current stream, which torch does not do after a failed capture.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()):
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets the infeed's thread keep copying during the capture.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            outputs = work()
    return graph.replay, outputs


class CudaGraphRunner:
    """Runs compiled code as a CUDA graph. `fixed` tensors are used in place; the others are copied to static inputs.

    So the caller sees in-place changes only to fixed tensors. Capture happens on the second call in a row with the same
    addresses: the first call loads and autotunes the kernels, which cannot be captured.
    """

    def __init__(self, compiled: Compiled, description: str) -> None:
        self._compiled = compiled
        self._description = description
        self._addresses: list[int] | None = None
        self._recordings = 0
        self._replay: Callable[[], None] | None = None
        self._inputs: Sequence[Tensor] = ()
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, fixed: list[Tensor], varying: list[Tensor], captured: list[Tensor]) -> Sequence[Tensor]:
        addresses = [tensor.data_ptr() for tensor in fixed + captured]
        if addresses != self._addresses:
            self._addresses, self._replay, self._inputs, self._outputs = addresses, None, (), ()
        elif self._replay is None and self._recordings < MAX_RECORDINGS:
            self._record(fixed, varying, captured)
        if self._replay is None:
            return self._compiled(fixed + varying + captured)
        _copy(self._inputs, varying)
        self._replay()
        # Return copies, because the next replay overwrites the static outputs while the caller may still hold them.
        return _copy([torch.empty_like(output) for output in self._outputs], self._outputs)

    def _record(self, fixed: list[Tensor], varying: list[Tensor], captured: list[Tensor]) -> None:
        self._recordings += 1
        inputs = [empty_like_strided(tensor).detach() for tensor in varying]
        try:
            if len({tensor.device for tensor in fixed + varying + captured}) > 1:
                raise RuntimeError("it reads a tensor on the host")
            self._replay, self._outputs = record(fixed[0].device, lambda: self._compiled(fixed + inputs + captured))
            self._inputs = inputs
        except RuntimeError as error:
            self._recordings = MAX_RECORDINGS
            log.warning("%s runs without a CUDA graph: %s", self._description, str(error).partition("\n")[0])


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copy by dtype, because a foreach copy is one kernel only if all its tensors have the same dtype."""
    with torch.no_grad():
        for dtype in {target.dtype for target in targets}:
            indices = [i for i, target in enumerate(targets) if target.dtype == dtype]
            foreach_copy([targets[i] for i in indices], [sources[i] for i in indices])
    return targets
