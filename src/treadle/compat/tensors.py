"""A TensorFlow tensor is a torch tensor. This converts values to one, and gives it TensorFlow's habits."""

import ctypes
import gc
import operator
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch
from keras.src.backend.torch.ops.core import get_device
from torch import Tensor
from torch.utils import _cxx_pytree as pytree

from treadle.compat.dtypes import TensorShape, TensorSpec, as_dtype, to_torch
from treadle.compat.names import export, provide
from treadle.errors import DimensionError

provide(Tensor, "tf.Tensor")
provide(None, "tf.newaxis")

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FOREIGN = (np.ndarray, list, tuple)
_WRITTEN_FOR_TORCH = ("torch", "treadle", "popart")


def convert(value: Any, dtype: Any = None) -> Tensor:
    """Arrays keep their type. Python's numbers become float32 and int32."""
    if isinstance(value, keras.Variable):
        value = value.value
    elif isinstance(value, (list, tuple)) and any(isinstance(x, (Tensor, keras.Variable)) for x in _leaves(value)):
        like = dtype or next(x.dtype for x in _leaves(value) if isinstance(x, (Tensor, keras.Variable)))
        value = torch.stack([convert(item, like) for item in value])
    if isinstance(value, Tensor):
        return value.to(get_device(), dtype and to_torch(dtype))
    array = np.array(value, order="C")
    own = as_dtype(array.dtype if array.dtype.kind not in "OSU" else "string or object")
    if dtype is None and not any(hasattr(leaf, "dtype") or hasattr(leaf, "__array__") for leaf in _leaves(value)):
        small = own == "int64" and np.array_equal(array, array.astype(np.int32))
        dtype = "int32" if small else "float32" if own.is_floating else own
    return torch.tensor(array, dtype=to_torch(dtype or own), device=get_device())


def convert_pair(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """What is not a tensor takes the type of what is."""
    if not is_tensor(x) and (is_tensor(y) or (hasattr(y, "dtype") and not hasattr(x, "dtype"))):
        y = convert(y)
        return _like(y, x), y
    x = convert(x)
    return x, convert(y) if is_tensor(y) else _like(x, y)


def snapshot(value: Any) -> Any:
    """A variable changes in place, and torch's views of it would change with it."""
    return convert(value).clone() if isinstance(value, (Tensor, keras.Variable)) else value


def conform(value: Any, spec: TensorSpec) -> Tensor:
    tensor = convert(value, spec.dtype)
    wanted = tensor.shape if spec.shape is None else spec.shape
    if len(wanted) != tensor.ndim or any(
        size not in (None, own) for size, own in zip(wanted, tensor.shape, strict=True)
    ):
        raise DimensionError(f"a tensor has shape {tuple(tensor.shape)}, but shape {tuple(wanted)} was declared")
    return tensor


def whole_numbers(values: Any) -> list[int]:
    """Read a shape or a list of axes, which may be one number, and may be or hold tensors."""
    if isinstance(values, (list, tuple)):
        return [int(value) for value in values]
    return np.ravel(values if isinstance(values, (int, np.ndarray)) else convert(values).tolist()).astype(int).tolist()


@export("tf.is_tensor")
def is_tensor(x: Any) -> bool:
    return isinstance(x, (Tensor, keras.Variable, keras.KerasTensor))


@export("tf.Variable")
class Variable(keras.Variable):
    def __init__(
        self,
        initial_value: Any,
        trainable: bool | None = None,
        *,
        name: str | None = None,
        dtype: Any = None,
        constraint: Any = None,
    ) -> None:
        value = convert(initial_value() if callable(initial_value) else initial_value, dtype).detach().clone()
        trainable = trainable is not False and value.is_floating_point()
        dtype = as_dtype(value.dtype).name
        super().__init__(lambda *_, **__: value, tuple(value.shape), dtype, trainable, autocast=False, name=name)
        self.constraint = constraint

    def read_value(self) -> Tensor:
        return self.value.clone()


def behave_as_tensorflow() -> None:
    """Change torch's tensors for the whole process. The engine hands plain ones to layers, so no subclass would do."""
    torch.set_grad_enabled(False)  # Only a tape records.
    if "get_shape" in vars(Tensor):
        return
    keras.Variable.__array_priority__ = Tensor.__array_priority__  # Or `array @ variable` would be NumPy's to do.
    keras.Variable.__getitem__ = lambda self, index: self.value[index].clone()
    shared = Tensor.numpy

    def to_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
        wide = self.float() if self.dtype == torch.bfloat16 else self
        return np.array(shared(wide, force=True), dtype, order="C")

    def numpy(self: Tensor, *, force: bool = False) -> Any:
        return shared(self, force=force) if _caller_is_torch_code() else to_array(self)[()]

    def call_numpy(self: Tensor, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, to_array, (args, kwargs))
        return function._implementation(*args, **kwargs)  # type: ignore[attr-defined]

    methods: dict[str, Any] = {
        "numpy": numpy,
        "__array__": to_array,
        "__array_function__": call_numpy,
        "__array_wrap__": lambda self, array, *_: array[()],
        "get_shape": lambda self: TensorShape(self.shape),
        "set_shape": _set_shape,
    }
    for name in _COMPARISONS + _ARITHMETIC + tuple(f"r{name}" for name in _ARITHMETIC):
        methods[f"__{name}__"] = _taking_arrays(getattr(Tensor, f"__{name}__"))
    for name in set(_ARITHMETIC) - {"matmul"}:
        methods[f"__i{name}__"] = _rebinding(getattr(Tensor, f"__i{name}__"), getattr(operator, f"__{name}__"))
    for name, method in methods.items():
        setattr(Tensor, name, method)
    # torch.Size is a C type, which refuses setattr. A Python `Tensor.shape` would slow down all of torch instead.
    (members,) = gc.get_referents(vars(torch.Size))
    members.update({name: vars(TensorShape)[name] for name in ("as_list", "ndims", "num_elements", "rank")})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Size))


def _set_shape(self: Tensor, shape: Any) -> None:
    conform(self, TensorSpec(shape, self.dtype))


def _taking_arrays(method: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """Left to NumPy, `tensor - array` would lose the gradient."""

    def apply(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, _FOREIGN) and not _caller_is_torch_code():
            other = _like(self, other)
        return method(self, other)

    return apply


def _rebinding(in_place: Callable[[Tensor, Any], Tensor], plain: Callable[[Tensor, Any], Tensor]) -> Any:
    """In TensorFlow `x += y` makes a new tensor, and leaves the old one to whoever else holds it."""

    def apply(self: Tensor, other: Any) -> Tensor:
        if _caller_is_torch_code():
            return in_place(self, other)
        return plain(self, _like(self, other) if isinstance(other, _FOREIGN) else other)

    return apply


def _caller_is_torch_code() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in _WRITTEN_FOR_TORCH


def _like(tensor: Tensor, value: Any) -> Tensor:
    """A fraction is never cut down to fit an integer tensor."""
    if not tensor.is_floating_point() and (own := convert(value)).is_floating_point():
        return own
    return convert(value, tensor.dtype)


def _leaves(value: Any) -> list[Any]:
    return pytree.tree_leaves(value) if isinstance(value, (list, tuple)) else [value]
