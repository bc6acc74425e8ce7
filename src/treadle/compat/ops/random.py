"""`tf.random`. After `set_seed`, eager calls give TensorFlow's values."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.compat import seeds
from treadle.compat.dtypes import as_dtype
from treadle.compat.ops.symbolic import op
from treadle.compat.tensors import convert, int_list
from treadle.errors import InputError


def _sample_standard(kind: str, shape: Any, dtype: Any, seed: int | None) -> Tensor:
    sizes = int_list(shape)
    return seeds.sample(kind, seeds.operation_stream((kind, as_dtype(dtype)), math.prod(sizes), seed), sizes, dtype)


@op("random.normal")
def normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = "float32", seed: int | None = None) -> Tensor:
    return _sample_standard("normal", shape, dtype, seed) * convert(stddev, dtype) + convert(mean, dtype)


@op("random.truncated_normal")
def truncated_normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = "float32", seed: int | None = None
) -> Tensor:
    return _sample_standard("truncated_normal", shape, dtype, seed) * convert(stddev, dtype) + convert(mean, dtype)


@op("random.uniform")
def uniform(shape: Any, minval: Any = 0, maxval: Any = None, dtype: Any = "float32", seed: int | None = None) -> Tensor:
    dtype, low = as_dtype(dtype), convert(minval, dtype)
    if dtype.is_floating:
        high = convert(1 if maxval is None else maxval, dtype)
        return _sample_standard("uniform", shape, dtype, seed) * (high - low) + low
    if maxval is None or int(maxval) <= int(minval):
        raise InputError(f"tf.random.uniform of {dtype} needs minval < maxval; found {minval} and {maxval}")
    sizes, span = int_list(shape), int(maxval) - int(minval)
    if (stream := seeds.operation_stream(("uniform", dtype), math.prod(sizes), seed)) is None:
        return torch.randint(span, sizes, dtype=low.dtype, device=low.device) + low
    words = stream.words(math.prod(sizes) * 2).view("<u8") if dtype.size == 8 else stream.words(math.prod(sizes))
    return convert((words % span).astype(np.int64).reshape(sizes) + int(minval), dtype)


@op("random.shuffle")
def shuffle(value: Any, seed: int | None = None) -> Tensor:
    value = convert(value)
    if (stream := seeds.operation_stream("shuffle", len(value) - 1, seed, blocks_per_value=1 / 4)) is None:
        return value[uniform([len(value)]).argsort()]
    order = list(range(len(value)))
    for place, word in enumerate(stream.words(max(len(order) - 1, 0)).tolist()):  # The Fisher-Yates shuffle.
        other = place + word % (len(order) - place)
        order[place], order[other] = order[other], order[place]
    return value[order]
