"""Making, casting, reshaping and indexing tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import torch
from torch import Tensor

from treadle.compat.dtypes import TensorSpec, to_torch
from treadle.compat.names import export
from treadle.compat.ops.symbolic import op
from treadle.compat.tensors import convert, convert_pair, convert_to_spec, int_list, is_tensor
from treadle.errors import DimensionError, InputError, UnsupportedError


class _ShapeArray(np.ndarray[Any, Any]):
    """The result of `tf.shape`: a NumPy array, not a tensor, so that `tf.reshape(x, shape)` can be compiled."""

    def __getitem__(self, index: Any) -> Any:
        return _shape_array(np.asarray(self)[index])

    def numpy(self) -> Any:
        return np.array(self)[()]


def _shape_array(values: Any, dtype: Any = None) -> _ShapeArray:
    return np.array(values, dtype and str(to_torch(dtype)).removeprefix("torch.")).view(_ShapeArray)


@export("tf.shape", "keras.backend.shape")
def shape(input: Any, out_type: Any = "int32", name: str | None = None) -> _ShapeArray:
    dims = input.shape if is_tensor(input) else convert(input).shape
    if isinstance(input, keras.KerasTensor) and None in dims:
        raise UnsupportedError(
            f"tf.shape of a symbolic tensor needs known sizes, and found {dims}; call it in a layer, or reshape by -1"
        )
    return _shape_array(tuple(dims), out_type)


@export("tf.size")
def size(input: Any, out_type: Any = "int32", name: str | None = None) -> _ShapeArray:
    return _shape_array(math.prod(shape(input).tolist()), out_type)


@export("tf.rank")
def rank(input: Any, name: str | None = None) -> _ShapeArray:
    return _shape_array(len(np.shape(input)), "int32")


@op("constant")
def constant(value: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    tensor = convert(value, dtype)
    if shape is None:
        return tensor
    return tensor.reshape(()).repeat(int_list(shape)) if tensor.numel() == 1 else reshape(tensor, shape)


op("convert_to_tensor")(convert)


@op("cast", "dtypes.cast")
def cast(x: Any, dtype: Any) -> Tensor:
    return convert(x).to(to_torch(dtype))


@op("identity")
def identity(input: Any) -> Tensor:
    return convert(input).clone()


@op("stop_gradient")
def stop_gradient(input: Any) -> Tensor:
    return convert(input).detach()


@op("ensure_shape")
def ensure_shape(x: Any, shape: Any) -> Tensor:
    x = convert(x)
    return convert_to_spec(x, TensorSpec(shape, x.dtype))


@op("range")
def range_(start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None) -> Tensor:
    bounds = [0, start, delta] if limit is None else [start, limit, delta]
    promoted = torch.stack([convert(bound).new_zeros(()) for bound in bounds])
    numbers = [bound if isinstance(bound, (int, float)) else np.asarray(bound).item() for bound in bounds]
    return torch.arange(*numbers, dtype=to_torch(dtype or promoted.dtype), device=promoted.device)


@op("linspace")
def linspace(start: Any, stop: Any, num: Any) -> Tensor:
    start, stop = (x if x.is_floating_point() else x.double() for x in convert_pair(start, stop))
    steps = torch.linspace(0, 1, int(num), dtype=start.dtype, device=start.device)
    return start.lerp(stop, steps.reshape(-1, *[1] * max(start.ndim, stop.ndim)))


@op("fill")
def fill(dims: Any, value: Any) -> Tensor:
    return convert(value).expand(int_list(dims)).clone()


@op("zeros")
def zeros(shape: Any, dtype: Any = "float32") -> Tensor:
    return fill(shape, convert(0, dtype))


@op("ones")
def ones(shape: Any, dtype: Any = "float32") -> Tensor:
    return fill(shape, convert(1, dtype))


@op("zeros_like")
def zeros_like(input: Any, dtype: Any = None) -> Tensor:
    return torch.zeros_like(convert(input, dtype))


@op("ones_like")
def ones_like(input: Any, dtype: Any = None) -> Tensor:
    return torch.ones_like(convert(input, dtype))


@op("eye", "linalg.eye")
def eye(num_rows: Any, num_columns: Any = None, *, dtype: Any = "float32") -> Tensor:
    return convert(torch.eye(int(num_rows), int(num_rows if num_columns is None else num_columns)), dtype)


@op("one_hot")
def one_hot(
    indices: Any, depth: Any, on_value: Any = None, off_value: Any = None, axis: int | None = None, dtype: Any = None
) -> Tensor:
    """An out-of-range index gives a row that is all `off_value`."""
    given = [value for value in (on_value, off_value) if value is not None]
    dtype = dtype or (convert(given[0]).dtype if given else "float32")
    on, off = convert(1 if on_value is None else on_value, dtype), convert(0 if off_value is None else off_value, dtype)
    hot = convert(indices).unsqueeze(-1) == torch.arange(int(depth), device=on.device)
    return on.where(hot, off).movedim(-1, -1 if axis is None else axis)


@op("reshape")
def reshape(tensor: Any, shape: Any) -> Tensor:
    return convert(tensor).reshape(int_list(shape))


@op("transpose")
def transpose(a: Any, perm: Any = None) -> Tensor:
    a = convert(a)
    return a.permute(list(reversed(range(a.ndim))) if perm is None else int_list(perm))


@op("expand_dims")
def expand_dims(input: Any, axis: Any) -> Tensor:
    return convert(input).unsqueeze(*int_list(axis))


@op("squeeze")
def squeeze(input: Any, axis: Any = None) -> Tensor:
    x, axes = convert(input), [] if axis is None else int_list(axis)
    if any(x.shape[axis] != 1 for axis in axes):
        raise DimensionError(f"tf.squeeze cannot remove axis {axis} of shape {tuple(x.shape)}")
    return x.squeeze(axes) if axes else x.squeeze()


@op("broadcast_to")
def broadcast_to(input: Any, shape: Any) -> Tensor:
    return convert(input).expand(int_list(shape))


@op("tile")
def tile(input: Any, multiples: Any) -> Tensor:
    return convert(input).repeat(int_list(multiples))


@op("repeat")
def repeat(input: Any, repeats: Any, axis: int | None = None) -> Tensor:
    counts = int_list(repeats)
    return convert(input).repeat_interleave(counts[0] if len(counts) == 1 else convert(counts), axis)


@op("concat")
def concat(values: Sequence[Any], axis: int) -> Any:
    if any(isinstance(value, _ShapeArray) for value in values) and not any(map(is_tensor, values)):
        return _shape_array(np.concatenate(values, axis), "int32")
    return torch.cat(_same_dtype(values), int(axis))


@op("stack")
def stack(values: Sequence[Any], axis: int = 0) -> Any:
    if any(isinstance(value, _ShapeArray) for value in values) and not any(map(is_tensor, values)):
        return _shape_array(np.stack(values, axis), "int32")
    return torch.stack(_same_dtype(values), axis)


@op("unstack")
def unstack(value: Any, num: int | None = None, axis: int = 0) -> list[Any]:
    parts = list(value) if isinstance(value, _ShapeArray) else list(convert(value).unbind(axis))
    if num not in (None, len(parts)):
        raise DimensionError(f"tf.unstack has num={num}, but the axis has size {len(parts)}")
    return parts


@op("split")
def split(value: Any, num_or_size_splits: Any, axis: int = 0) -> list[Tensor]:
    x, sizes = convert(value), int_list(num_or_size_splits)
    if np.ndim(num_or_size_splits) == 0:
        sizes = [x.shape[axis] // sizes[0]] * sizes[0]
    return list(x.split([x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes], axis))


@op("slice")
def slice_(input_: Any, begin: Any, size: Any) -> Tensor:
    x = convert(input_)
    for axis, (start, length) in enumerate(zip(int_list(begin), int_list(size), strict=True)):
        x = x.narrow(axis, start, x.shape[axis] - start if length == -1 else length)
    return x


@op("reverse")
def reverse(tensor: Any, axis: Any) -> Tensor:
    return convert(tensor).flip(int_list(axis))


@op("pad")
def pad(tensor: Any, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0) -> Tensor:
    x, sides = convert(tensor), [int_list(pair) for pair in paddings]
    if mode.upper() == "CONSTANT":
        return torch.nn.functional.pad(x, [n for pair in reversed(sides) for n in pair], value=float(constant_values))
    if mode.upper() not in ("REFLECT", "SYMMETRIC"):
        raise InputError(f"tf.pad has mode={mode!r}; use CONSTANT, REFLECT or SYMMETRIC")
    numpy_mode: Any = mode.lower()
    for axis, pair in enumerate(sides):
        x = x.index_select(axis, convert(np.pad(np.arange(x.shape[axis]), pair, numpy_mode)))
    return x


@op("gather")
def gather(params: Any, indices: Any, *, axis: Any = None, batch_dims: int = 0) -> Tensor:
    x, index = convert(params), convert(indices, "int64")
    batch_dims += index.ndim if batch_dims < 0 else 0
    axis = batch_dims if axis is None else int(axis) % x.ndim
    if batch_dims:
        return torch.vmap(lambda x, index: gather(x, index, axis=axis - 1, batch_dims=batch_dims - 1))(x, index)
    return x.index_select(axis, index.flatten()).reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


@op("boolean_mask")
def boolean_mask(tensor: Any, mask: Any, axis: int | None = None) -> Tensor:
    index: Any = *[slice(None)] * (axis or 0), convert(mask, "bool")
    return convert(tensor)[index]


@op("where")
def where(condition: Any, x: Any = None, y: Any = None) -> Tensor:
    mask = convert(condition, "bool")
    return mask.nonzero() if x is None and y is None else torch.where(mask, *convert_pair(x, y))


@op("sort")
def sort(values: Any, axis: int = -1, direction: str = "ASCENDING") -> Tensor:
    return _sorted(values, axis, direction).values


@op("argsort")
def argsort(values: Any, axis: int = -1, direction: str = "ASCENDING", stable: bool = False) -> Tensor:
    return _sorted(values, axis, direction).indices.int()


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@op("math.top_k", "nn.top_k")
def top_k(input: Any, k: Any = 1, sorted: bool = True) -> TopK:
    """Ties go to the lower index, as in TensorFlow."""
    values, indices = _sorted(input, -1, "DESCENDING")
    return TopK(values.narrow(-1, 0, int(k)), indices.narrow(-1, 0, int(k)).int())


def _sorted(values: Any, axis: int, direction: str) -> Any:
    if direction not in ("ASCENDING", "DESCENDING"):
        raise InputError(f"direction={direction!r} is not valid; use ASCENDING or DESCENDING")
    return convert(values).sort(dim=axis, descending=direction == "DESCENDING", stable=True)


def _same_dtype(values: Sequence[Any]) -> list[Tensor]:
    first = convert(next(filter(is_tensor, values), values[0]))
    return [convert_pair(first, value)[1] for value in values]
