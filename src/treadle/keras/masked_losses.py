"""Tells the engine the count that a masked Keras loss divides by, so that it can use the whole batch's.

Every `keras.losses.Loss` reduces its values with one function, wherever it is called. Keras has no hook there, so this
module wraps that function. Outside a pass that counts, the wrapper changes nothing.
"""

from typing import Any

from keras import ops
from keras.src.losses import loss as keras_loss

from treadle.engine.core import active_frame
from treadle.engine.hardware import widest_float
from treadle.engine.means import batch_mean

_reduce = keras_loss.reduce_weighted_values


def install() -> None:
    keras_loss.reduce_weighted_values = _reduce_over_whole_batch


def _reduce_over_whole_batch(
    values: Any, sample_weight: Any = None, mask: Any = None, reduction: str = "sum_over_batch_size", dtype: Any = None
) -> Any:
    mean = _reduce(values, sample_weight, mask, reduction, dtype)
    if (frame := active_frame()) is None or frame.means is None or not ops.shape(values):
        return mean
    if reduction in ("sum_over_batch_size", "mean"):
        weights = mask
    elif reduction == "mean_with_sample_weight":
        weights = keras_loss.apply_mask(sample_weight, mask, dtype, reduction)
    else:
        weights = None
    if weights is None:
        return mean
    weights = ops.convert_to_tensor(weights)
    count = weights.sum(dtype=widest_float(weights.device))
    return batch_mean(mean * count, count).to(mean.dtype)
