"""`tf.Tensor` is `torch.Tensor`. This module converts values to it, and patches it to behave like TensorFlow's."""

import ctypes
import gc
import operator
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import optree
import torch
from keras.src.backend.torch.ops.core import get_device
from torch import Tensor

from treadle.compat.dtypes import TensorShape, TensorSpec, as_dtype, to_torch
from treadle.compat.names import export, provide
from treadle.compat.patching import is_script
from treadle.errors import DimensionError

provide(Tensor, "tf.Tensor")
provide(None, "tf.newaxis")

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARRAY_LIKE = (np.ndarray, list, tuple)
_TORCH_PACKAGES = ("torch", "treadle", "popart")


def convert(value: Any, dtype: Any = None) -> Tensor:
    """`tf.convert_to_tensor`: arrays keep their dtype, and Python numbers become float32 or int32."""
    if isinstance(value, keras.Variable):
        value = value.value
    elif isinstance(value, (list, tuple)) and any(isinstance(x, (Tensor, keras.Variable)) for x in _leaves(value)):
        like = dtype or next(x.dtype for x in _leaves(value) if isinstance(x, (Tensor, keras.Variable)))
        value = torch.stack([convert(item, like) for item in value])
    if isinstance(value, Tensor):
        return value.to(get_device(), dtype and to_torch(dtype))
    array = np.array(value, order="C")
    natural = as_dtype(array.dtype if array.dtype.kind not in "OSU" else "string or object")
    if dtype is None and not any(hasattr(leaf, "dtype") or hasattr(leaf, "__array__") for leaf in _leaves(value)):
        fits_int32 = natural == "int64" and np.array_equal(array, array.astype(np.int32))
        dtype = "int32" if fits_int32 else "float32" if natural.is_floating else natural
    return torch.tensor(array, dtype=to_torch(dtype or natural), device=get_device())


def convert_pair(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """Convert two operands. If only one is a tensor, the other takes its dtype."""
    if not is_tensor(x) and (is_tensor(y) or (hasattr(y, "dtype") and not hasattr(x, "dtype"))):
        y = convert(y)
        return _convert_like(y, x), y
    x = convert(x)
    return x, convert(y) if is_tensor(y) else _convert_like(x, y)


def snapshot(value: Any) -> Any:
    """Copy a tensor or variable, so that a later assignment to the variable does not change the result."""
    return convert(value).clone() if isinstance(value, (Tensor, keras.Variable)) else value


def convert_to_spec(value: Any, spec: TensorSpec) -> Tensor:
    tensor = convert(value, spec.dtype)
    declared = tensor.shape if spec.shape is None else spec.shape
    sizes = zip(declared, tensor.shape, strict=False)
    if len(declared) != tensor.ndim or any(size not in (None, actual) for size, actual in sizes):
        raise DimensionError(f"a tensor has shape {tuple(tensor.shape)}, but shape {tuple(declared)} was declared")
    return tensor


def int_list(values: Any) -> list[int]:
    """Convert a shape or axes to a list of ints. `values` may be a number, a tensor, or a sequence of either."""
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


def patch_torch_tensors() -> None:
    """Patch `torch.Tensor` process-wide. A subclass would not work, because the engine gives layers plain tensors."""
    torch.set_grad_enabled(False)  # Autograd is enabled only inside a GradientTape.
    if "get_shape" in vars(Tensor):
        return
    keras.Variable.__array_priority__ = Tensor.__array_priority__  # Keeps `array @ variable` out of NumPy.
    keras.Variable.__getitem__ = lambda self, index: self.value[index].clone()
    torch_numpy = Tensor.numpy

    def to_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
        upcast = self.float() if self.dtype == torch.bfloat16 else self
        return np.array(torch_numpy(upcast, force=True), dtype, order="C")

    def numpy(self: Tensor, *, force: bool = False) -> Any:
        return torch_numpy(self, force=force) if _caller_is_torch_code() else to_array(self)[()]

    def call_numpy(self: Tensor, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        arguments: Any = args, kwargs
        args, kwargs = optree.tree_map(lambda x: to_array(x) if isinstance(x, Tensor) else x, arguments)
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
        methods[f"__{name}__"] = _converting_operand(getattr(Tensor, f"__{name}__"))
    for name in set(_ARITHMETIC) - {"matmul"}:
        methods[f"__i{name}__"] = _out_of_place(getattr(Tensor, f"__i{name}__"), getattr(operator, f"__{name}__"))
    for name in ("__truediv__", "__rtruediv__"):
        methods[name] = _converting_operand(getattr(Tensor, name), divides=True)
    keras.Variable.__truediv__ = _dividing(operator.truediv, keras.Variable.__truediv__)
    keras.Variable.__rtruediv__ = _dividing(lambda x, y: y / x, keras.Variable.__rtruediv__)
    for name, method in methods.items():
        setattr(Tensor, name, method)
    # Edit `torch.Size`'s dict, as this C type refuses setattr. Overriding `Tensor.shape` would slow down all of torch.
    (members,) = gc.get_referents(vars(torch.Size))
    members.update({name: vars(TensorShape)[name] for name in ("as_list", "ndims", "num_elements", "rank")})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Size))


def _set_shape(self: Tensor, shape: Any) -> None:
    convert_to_spec(self, TensorSpec(shape, self.dtype))


def _converting_operand(
    method: Callable[[Tensor, Any], Tensor], *, divides: bool = False
) -> Callable[[Tensor, Any], Tensor]:
    """Make an operator convert arrays and lists to tensors. Otherwise NumPy runs it, and the gradient is lost."""

    def apply(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, _ARRAY_LIKE) and not _caller_is_torch_code():
            other = _convert_like(self, other)
        return method(_widened(self, other) if divides and is_script(sys._getframe(1)) else self, other)

    return apply


def _widened(x: Any, other: Any) -> Any:
    """TensorFlow divides 32-bit and 64-bit integers in float64."""
    wide = x.dtype in (torch.int32, torch.int64, "int32", "int64") and not isinstance(other, (float, keras.KerasTensor))
    return convert(x, "float64") if wide and not convert(other).is_floating_point() else x


def _dividing(on_tensor: Callable[[Any, Any], Any], on_variable: Callable[[Any, Any], Any]) -> Any:
    def apply(self: Any, other: Any) -> Any:
        widened = _widened(self, other) if is_script(sys._getframe(1)) else self
        return on_variable(self, other) if widened is self else on_tensor(widened, _convert_like(widened, other))

    return apply


def _out_of_place(in_place: Callable[[Tensor, Any], Tensor], plain: Callable[[Tensor, Any], Tensor]) -> Any:
    """Make `x += y` create a new tensor, as in TensorFlow, except when called from code written for torch."""

    def apply(self: Tensor, other: Any) -> Tensor:
        if _caller_is_torch_code():
            return in_place(self, other)
        self = _widened(self, other) if plain is operator.truediv and is_script(sys._getframe(1)) else self
        return plain(self, _convert_like(self, other) if isinstance(other, _ARRAY_LIKE) else other)

    return apply


def _caller_is_torch_code() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in _TORCH_PACKAGES


def _convert_like(tensor: Tensor, value: Any) -> Tensor:
    """Convert `value` to `tensor`'s dtype, but never truncate a float to an integer dtype."""
    if not tensor.is_floating_point() and (natural := convert(value)).is_floating_point():
        return natural
    return convert(value, tensor.dtype)


def _leaves(value: Any) -> list[Any]:
    is_sequence = isinstance(value, (list, tuple))
    return optree.tree_leaves(value) if is_sequence else [value]
