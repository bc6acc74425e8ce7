"""Replays compiled code as a CUDA graph, so that the host launches all of its kernels in one call."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.engine.compile.inductor import Compiled
from treadle.engine.compile.tracing import empty_like_strided

log = logging.getLogger("treadle")

MAX_RECORDINGS = 4
"""Each waits for the device, so tensors that keep moving would make a run slower."""


def record(device: torch.device, work: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Do not run `work`, but return a function that does, and the tensors that this fills."""
    # After a recording that fails, torch leaves its stream current.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()):
        graph = torch.cuda.CUDAGraph()
        # The infeed's thread goes on copying meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            outputs = work()
    return graph.replay, outputs


class CudaGraphRunner:
    """A recording holds addresses. It works on the `fixed` tensors where they are, and on copies of the others.

    So the code may change only fixed tensors for the caller. It is recorded on the second call in a row with the same
    ones: the first loads and tunes the kernels, which cannot be recorded.
    """

    def __init__(self, compiled: Compiled, description: str) -> None:
        self._compiled = compiled
        self._description = description
        self._addresses: list[int] | None = None
        self._recordings = 0
        self._replay: Callable[[], None] | None = None
        self._inputs: Sequence[Tensor] = ()
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, fixed: list[Tensor], varying: list[Tensor], captured_tensors: list[Tensor]) -> Sequence[Tensor]:
        addresses = [tensor.data_ptr() for tensor in fixed + captured_tensors]
        if addresses != self._addresses:
            self._addresses, self._replay, self._inputs, self._outputs = addresses, None, (), ()
        elif self._replay is None and self._recordings < MAX_RECORDINGS:
            self._record(fixed, varying, captured_tensors)
        if self._replay is None:
            return self._compiled(fixed + varying + captured_tensors)
        _copy(self._inputs, varying)
        self._replay()
        # The next replay overwrites its outputs, and the caller may keep them for longer.
        return _copy([torch.empty_like(output) for output in self._outputs], self._outputs)

    def _record(self, fixed: list[Tensor], varying: list[Tensor], captured_tensors: list[Tensor]) -> None:
        self._recordings += 1
        inputs = [empty_like_strided(tensor).detach() for tensor in varying]
        try:
            if len({tensor.device for tensor in fixed + varying + captured_tensors}) > 1:
                raise RuntimeError("it reads a tensor on the host")
            self._replay, self._outputs = record(
                fixed[0].device, lambda: self._compiled(fixed + inputs + captured_tensors)
            )
            self._inputs = inputs
        except RuntimeError as error:
            self._recordings = MAX_RECORDINGS
            log.warning("%s runs without a CUDA graph: %s", self._description, str(error).partition("\n")[0])


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Sequence[Tensor]:
    """torch copies a list in one kernel only if it has one type."""
    with torch.no_grad():
        for dtype in {target.dtype for target in targets}:
            places = [place for place, target in enumerate(targets) if target.dtype == dtype]
            torch._foreach_copy_([targets[place] for place in places], [sources[place] for place in places])
    return targets
