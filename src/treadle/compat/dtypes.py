"""`tf.DType` (`tf.float32` and so on), `tf.TensorShape` and `tf.TensorSpec`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from treadle.compat.names import PORTING, export, provide
from treadle.errors import UnsupportedError

_NAMES = ("bfloat16", "bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8")


@export("tf.DType", "tf.dtypes.DType")
class DType(str):
    """A dtype's name, which is what Keras accepts. It also compares equal to the matching torch and NumPy dtypes."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        try:
            return other is not None and _name_of(other) == self.name
        except TypeError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"tf.{self}"

    @property
    def name(self) -> str:
        return str(self)

    @property
    def as_numpy_dtype(self) -> type:
        return np.dtype(self.name).type

    @property
    def is_floating(self) -> bool:
        return "float" in self

    @property
    def is_integer(self) -> bool:
        return "int" in self

    @property
    def size(self) -> int:
        return to_torch(self).itemsize

    @property
    def min(self) -> float:
        return (torch.finfo if self.is_floating else torch.iinfo)(to_torch(self)).min

    @property
    def max(self) -> float:
        return (torch.finfo if self.is_floating else torch.iinfo)(to_torch(self)).max


_DTYPES = {name: provide(DType(name), f"tf.{name}", f"tf.dtypes.{name}") for name in _NAMES}
provide(_DTYPES["float16"], "tf.half")
provide(_DTYPES["float64"], "tf.double")


@export("tf.as_dtype", "tf.dtypes.as_dtype")
def as_dtype(type_value: Any) -> DType:
    if (name := _name_of(type_value)) not in _DTYPES:
        raise UnsupportedError(f"tensors of type {name} are not provided by `treadle run`. {PORTING}")
    return _DTYPES[name]


def to_torch(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, as_dtype(dtype))


def _name_of(dtype: Any) -> str:
    if isinstance(dtype, (str, torch.dtype)):
        name = str(dtype).removeprefix("torch.")
        return {"float": "float32", "half": "float16", "double": "float64"}.get(name, name)
    return "float32" if dtype is float else np.dtype(dtype).name


@export("tf.TensorShape")
class TensorShape(tuple[int | None, ...]):
    def __new__(cls, dims: int | Iterable[int | None]) -> "TensorShape":
        return super().__new__(cls, dims if isinstance(dims, Iterable) else [dims])

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return TensorShape(item) if isinstance(index, slice) else item

    def as_list(self) -> list[int | None]:
        return list(self)

    @property
    def rank(self) -> int:
        return len(self)

    ndims = rank

    def num_elements(self) -> int | None:
        known = [size for size in self if size is not None]
        return math.prod(known) if len(known) == len(self) else None


@export("tf.TensorSpec")
@dataclass
class TensorSpec:
    shape: Any
    """None matches any shape."""
    dtype: Any = "float32"
    name: str | None = None

    def __post_init__(self) -> None:
        self.shape = None if self.shape is None else TensorShape(self.shape)
        self.dtype = as_dtype(self.dtype)
