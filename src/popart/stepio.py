"""The objects through which a user's arrays reach a session."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from popart.dataflow import BatchCounts
from popart.errors import popart_exception, popart_runtime_error
from popart.tensor_info import TensorInfo

_ONE = BatchCounts()


def _contiguous(owner: str, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    converted = {name: np.asarray(array) for name, array in arrays.items()}
    for name, array in converted.items():
        if not array.flags.c_contiguous:
            raise popart_exception(f"{owner} needs the array of {name!r} to be C-contiguous; use np.ascontiguousarray")
    return converted


class PyStepIO:
    """Holds the arrays themselves, so a run sees changes to the inputs, and fills the outputs in place."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        self.inputs, self.outputs = _contiguous("PyStepIO", inputs), _contiguous("PyStepIO", outputs)
        self.checked = True
        self.offsets: dict[str, int] = {}

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """Without asserts, inputs of any size are read cyclically across runs, and outputs are truncated to fit."""
        self.checked = enable


@dataclass
class PyStepIOCallback:
    """Supplies inputs and receives anchors through callbacks, each called per tensor, micro-batch and replica."""

    input_callback: Callable[[str, bool], Any]
    input_complete_callback: Callable[[str], object]
    output_callback: Callable[[str], Any]
    output_complete_callback: Callable[[str], object]


class PyWeightsIO:
    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.weights = _contiguous("PyWeightsIO", weights)


def check_buffer(
    array: Any, what: str, info: TensorInfo, counts: BatchCounts | None = _ONE, *, output: bool = False
) -> None:
    """Check an array's dtype, and that it holds `counts.total` tensors like `info`. None allows any size above 0."""
    if not isinstance(array, (np.ndarray, np.generic)):
        raise popart_runtime_error(f"{what} needs a NumPy array, but got {type(array).__name__}")
    downcast = not output and array.dtype == np.int64 and info.numpy == np.int32
    if array.dtype != info.numpy and not downcast:
        raise popart_runtime_error(f"{what} needs an array of {info.numpy}, but got {array.dtype}")
    if downcast and (array.astype(np.int32) != array).any():
        raise popart_runtime_error(f"{what} is INT32, and its int64 array has values that do not fit")
    size = info.nelms() * (counts or _ONE).total
    if array.size != size and (counts is not None or not array.size):
        factors = "".join(f"{name} {count} x " for name, count in (counts or _ONE).visible_axes().items())
        layout = f"{factors}shape {info.shape()}"
        raise popart_runtime_error(f"{what} needs {size} elements ({layout}), but got {array.size}")
    if output and not (array.flags.writeable and array.flags.c_contiguous):
        raise popart_runtime_error(f"{what} needs an array that is writable and C-contiguous")
