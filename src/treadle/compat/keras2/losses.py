"""Losses and metrics, and what a compiled model hands them."""

from numbers import Number
from typing import Any

import keras
from keras import tree
from keras.src import activations, ops
from keras.src.losses import loss as loss_module
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics
from torch import Tensor

from treadle.compat.keras2.spelling import Function, Spelling, around
from treadle.compat.names import export, provide
from treadle.compat.tensors import convert, snapshot
from treadle.keras import layers as lowerings


@export("keras.losses.Reduction")
class Reduction:
    AUTO = "auto"
    NONE = "none"
    SUM = "sum"
    SUM_OVER_BATCH_SIZE = "sum_over_batch_size"


Spelling(order=("name", "dtype")).teach(keras.Metric)
Spelling(converted={"fn": lambda fn: getattr(keras.metrics, fn) if isinstance(fn, str) else fn}).teach(
    keras.metrics.MeanMetricWrapper  # TensorFlow's .h5 files give the function by name.
)
Spelling(
    order=("reduction", "name"), converted={"reduction": lambda how: "sum_over_batch_size" if how == "auto" else how}
).teach(keras.Loss)


@around(keras.Loss, "__call__")
def _loss(call: Function, self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    """Keras 3 would take a list of numbers for several targets, and lose the logits when it casts."""
    y_true, y_pred = (convert(y) if _is_numbers(y) else y for y in (y_true, y_pred))
    if hasattr(y_pred, "_keras_logits") and (wide := convert(y_pred, self.dtype)) is not y_pred:
        vars(wide).update(vars(y_pred))
        y_pred = wide
    return call(self, y_true, y_pred, sample_weight)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(leaf, Number) for leaf in tree.flatten(value))


def _crossentropy(compute: Function, target: Any, output: Any, from_logits: bool = False, **axis: int) -> Any:
    """Keras 2 goes back to what a softmax or a sigmoid was given. Clipping its output would leave no gradient."""
    if isinstance(logits := getattr(output, "_keras_logits", None), Tensor):
        output, from_logits = logits.to(output.dtype), True
    return compute(target, output, from_logits, **axis)


for _name in ("binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy"):
    provide(around(ops, _name)(_crossentropy), f"keras.backend.{_name}")


@around(lowerings, "_softmax")
def _softmax(softmax: Function, x: Tensor, context: Any) -> Tensor:
    """Keras's own activations note their logits, and the engine's do not."""
    if (output := softmax(x, context)) is not x:
        output._keras_logits = x
    return output


lowerings._ACTIVATIONS[activations.sigmoid] = activations.sigmoid


@around(loss_module, "apply_mask")
def _apply_mask(apply: Function, sample_weight: Any, mask: Any, dtype: Any, reduction: Any) -> Any:
    """In Keras 2.6 masked steps count in a loss's mean, as zeros."""
    return apply(sample_weight, mask, dtype, "sum")


def _with_columns(method: Function, self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    """Targets of one axis get a second. Without it, `y_true - y_pred` in a custom loss would be a square matrix."""
    y_true = tree.map_structure(lambda y: y[:, None] if getattr(y, "ndim", 0) == 1 else y, y_true)
    return method(self, y_true, y_pred, sample_weight)


around(CompileLoss, "call")(_with_columns)
around(CompileMetrics, "update_state")(_with_columns)


@around(CompileMetrics, "_build_metrics_set")
def _for_each_output(build: Function, self: Any, metrics: Any, outputs: int, *args: Any, **kwargs: Any) -> Any:
    """Every output gets all of a flat list of metrics. Keras 3 would deal them out, one to each."""
    if metrics and outputs > 1 and isinstance(metrics, (list, tuple)) and not any(map(tree.is_nested, metrics)):
        metrics = [[_fresh(metric) for metric in metrics] for _ in range(outputs)]
    return build(self, metrics, outputs, *args, **kwargs)


def _fresh(metric: Any) -> Any:
    return metric.from_config(metric.get_config()) if isinstance(metric, keras.Metric) else metric


def _metric_class(cls: Any) -> None:
    """A subclass may have the older name for `reset_state`, and may return a variable as its result."""
    if "reset_states" in vars(cls) and "reset_state" not in vars(cls):
        cls.reset_state = cls.reset_states
    if "result" in vars(cls):
        around(cls, "result")(lambda result, self: tree.map_structure(snapshot, result(self)))


keras.Metric.reset_states = lambda self: self.reset_state()
keras.Metric.__init_subclass__ = classmethod(_metric_class)
_metric_class(keras.metrics.Sum)
