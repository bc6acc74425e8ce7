"""A tensor's type and shape."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper

from popart.enums import DataType
from popart.errors import popart_exception
from treadle.errors import join_or
from treadle.onnx.tensors import DTYPES

_NAMES = {TensorProto.DataType.Value(kind.name): kind.name for kind in DataType if kind != DataType.UNDEFINED}
_CODES = {
    spelling: code for code, name in _NAMES.items() for spelling in (name, helper.tensor_dtype_to_np_dtype(code).name)
}


def type_code(dtype: Any) -> int:
    """Return ONNX's number for a `DataType`, its name, or a NumPy or torch type."""
    if isinstance(dtype, DataType):
        name = dtype.name
    elif isinstance(dtype, (type, np.dtype)):
        name = np.dtype(dtype).name
    else:
        name = str(dtype).removeprefix("torch.")
    if name not in _CODES:
        raise popart_exception(f"the type {dtype!r} is not supported; use {join_or(_NAMES.values())}")
    return _CODES[name]


class TensorInfo:
    """`TensorInfo(dtype, shape)` or `TensorInfo(array)`."""

    def __init__(self, dataType: Any, shape: Iterable[int] | None = None) -> None:
        if shape is None:
            if not isinstance(dataType, (np.ndarray, np.generic)):
                raise TypeError("TensorInfo takes an array, or a type and a shape")
            dataType, shape = dataType.dtype, dataType.shape
        self.code = type_code(dataType)
        self._shape = tuple(map(int, shape))

    def shape(self) -> list[int]:
        return list(self._shape)

    def data_type(self) -> str:
        return _NAMES[self.code]

    def data_type_lcase(self) -> str:
        return self.numpy.name

    def dataType(self) -> Any:
        return DataType[self.data_type()]

    def rank(self) -> int:
        return len(self._shape)

    def dim(self, i: int) -> int:
        if not 0 <= i < self.rank():
            raise popart_exception(f"a tensor of shape {self.shape()} has no axis {i}")
        return self._shape[i]

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * self.numpy.itemsize

    @property
    def numpy(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.code)

    @property
    def torch(self) -> torch.dtype:
        return DTYPES[self.code]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and (self.code, self._shape) == (other.code, other._shape)

    def __hash__(self) -> int:
        return hash((self.code, self._shape))

    def __repr__(self) -> str:
        return f"{self.data_type()} {self.shape()}"


class InputShapeInfo:
    """The shapes and types of the inputs that a model declares with symbolic sizes."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, tensorId: str, info: TensorInfo) -> None:
        self._infos[tensorId] = info

    def has(self, tensorId: str) -> bool:
        return tensorId in self._infos

    def get(self, tensorId: str) -> TensorInfo:
        if tensorId not in self._infos:
            raise popart_exception(f"InputShapeInfo has no tensor {tensorId!r}")
        return self._infos[tensorId]
