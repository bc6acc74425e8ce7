"""The objects through which a user's arrays reach a session."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from popart.dataflow import Counts
from popart.errors import popart_exception, popart_runtime_error
from popart.tensor_info import TensorInfo

_ONE = Counts()


def _contiguous(owner: str, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    held = {name: np.asarray(array) for name, array in arrays.items()}
    for name, array in held.items():
        if not array.flags.c_contiguous:
            raise popart_exception(f"{owner} needs the array of {name!r} to be C-contiguous; use np.ascontiguousarray")
    return held


class PyStepIO:
    """Holds the arrays themselves, so a run sees changes to the inputs, and fills the outputs in place."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        self.inputs, self.outputs = _contiguous("PyStepIO", inputs), _contiguous("PyStepIO", outputs)
        self.checked = True
        self.offsets: dict[str, int] = {}

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """Without them, an input of any size is read as a ring, on from run to run. An output takes what fits."""
        self.checked = enable


@dataclass
class PyStepIOCallback:
    """Each call is for one tensor of one micro-batch of one replica."""

    input_callback: Callable[[str, bool], Any]
    input_complete_callback: Callable[[str], object]
    output_callback: Callable[[str], Any]
    output_complete_callback: Callable[[str], object]


class PyWeightsIO:
    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.weights = _contiguous("PyWeightsIO", weights)


def check_buffer(
    array: Any, what: str, info: TensorInfo, counts: Counts | None = _ONE, *, filled: bool = False
) -> None:
    """Check an array that is to hold `counts` tensors of `info`, or any number of elements if that is None."""
    if not isinstance(array, (np.ndarray, np.generic)):
        raise popart_runtime_error(f"{what} needs a NumPy array, but got {type(array).__name__}")
    narrowed = not filled and array.dtype == np.int64 and info.numpy == np.int32
    if array.dtype != info.numpy and not narrowed:
        raise popart_runtime_error(f"{what} needs an array of {info.numpy}, but got {array.dtype}")
    if narrowed and (array.astype(np.int32) != array).any():
        raise popart_runtime_error(f"{what} is INT32, and its int64 array has values that do not fit")
    size = info.nelms() * (counts or _ONE).total
    if array.size != size and (counts is not None or not array.size):
        factors = "".join(f"{name} {count} x " for name, count in (counts or _ONE).above_one().items())
        raise popart_runtime_error(
            f"{what} needs {size} elements ({factors}shape {info.shape()}), but got {array.size}"
        )
    if filled and not (array.flags.writeable and array.flags.c_contiguous):
        raise popart_runtime_error(f"{what} needs an array that is writable and C-contiguous")
