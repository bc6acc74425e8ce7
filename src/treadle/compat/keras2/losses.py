"""Keras 2's behaviour for losses and metrics, including how a compiled model calls them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Number
from typing import Any, Literal

import keras
from keras import tree
from keras.src import activations, ops
from keras.src.backend.common.keras_tensor import any_symbolic_tensors
from keras.src.losses import loss as loss_module
from keras.src.losses import losses as losses_module
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics
from torch import Tensor

from treadle.compat.names import export, provide
from treadle.compat.patching import ArgumentMap, Function, monkeypatch
from treadle.compat.tensors import convert, snapshot
from treadle.keras import lowerings

_Caller = Literal["compile", "a compiled loss", "other code"]
_CALLER: ContextVar[_Caller] = ContextVar("caller", default="other code")


@export("keras.losses.Reduction")
class Reduction:
    AUTO = "auto"
    NONE = "none"
    SUM = "sum"
    SUM_OVER_BATCH_SIZE = "sum_over_batch_size"


ArgumentMap(order=("name", "dtype")).patch(keras.Metric)
ArgumentMap(converted={"fn": lambda fn: getattr(keras.metrics, fn) if isinstance(fn, str) else fn}).patch(
    keras.metrics.MeanMetricWrapper  # Accept a name for `fn`, because TensorFlow's .h5 files store the name.
)
ArgumentMap(
    order=("reduction", "name"), converted={"reduction": lambda how: "sum_over_batch_size" if how == "auto" else how}
).patch(keras.Loss)


@monkeypatch(keras.Loss, "__call__")
def _call_loss(call: Function, self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    """Treat a list of numbers as one tensor, not several. Keep `y_pred._keras_logits` when casting to `self.dtype`."""
    y_true, y_pred = (convert(y) if _is_numbers(y) else y for y in (y_true, y_pred))
    if hasattr(y_pred, "_keras_logits") and (cast := convert(y_pred, self.dtype)) is not y_pred:
        vars(cast).update(vars(y_pred))
        y_pred = cast
    with _called_from("a compiled loss" if _CALLER.get() == "compile" else "other code"):
        return call(self, y_true, y_pred, sample_weight)


@monkeypatch(CompileLoss, "__init__")
def _one_loss_for_all_weights(init: Function, self: Any, loss: Any, loss_weights: Any = None, **kwargs: Any) -> None:
    if not tree.is_nested(loss) and len(tree.flatten(loss_weights)) > 1:
        loss = tree.map_structure(lambda _: loss, loss_weights)
    init(self, loss, loss_weights, **kwargs)


@monkeypatch(CompileLoss, "call")
def _call_compiled_losses(call: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    with _called_from("compile"):
        return call(self, *args, **kwargs)


@contextmanager
def _called_from(caller: _Caller) -> Iterator[None]:
    token = _CALLER.set(caller)
    try:
        yield
    finally:
        _CALLER.reset(token)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(leaf, Number) for leaf in tree.flatten(value))


def _crossentropy(compute: Function, target: Any, output: Any, from_logits: bool = False, **axis: int) -> Any:
    """As in Keras 2, use a softmax's or sigmoid's logits, because clipped probabilities (Keras 3) stop gradients."""
    as_given = from_logits and hasattr(output, "_from_operation")
    if isinstance(logits := getattr(output, "_keras_logits", None), Tensor) and not as_given:
        output, from_logits = logits.to(output.dtype), True
    return compute(target, output, from_logits, **axis)


@monkeypatch(ops, "binary_crossentropy")
def _binary_crossentropy(compute: Function, target: Any, output: Any, from_logits: bool = False) -> Any:
    """Keras 2 adds epsilon to the clipped probabilities."""
    if from_logits or any_symbolic_tensors((target, output)):
        return compute(target, output, from_logits)
    epsilon = keras.config.epsilon()
    output = convert(output).clamp(epsilon, 1 - epsilon)
    target = convert(target, output.dtype)
    return -(target * (output + epsilon).log() + (1 - target) * (1 - output + epsilon).log())


for _name in ("binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy"):
    monkeypatch(ops, _name)(_crossentropy)
    provide(getattr(ops, _name), f"keras.backend.{_name}")


@monkeypatch(keras.metrics.MeanMetricWrapper, "update_state")
@monkeypatch(losses_module.LossFunctionWrapper, "call")
def _squeeze_to_one_rank(method: Function, self: Any, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras 2's classes drop a last axis of 1 that only one side has. Its functions broadcast instead."""
    if not (tree.is_nested(y_true) or tree.is_nested(y_pred)) and hasattr(y_true, "shape") and hasattr(y_pred, "shape"):
        y_true, squeezed = loss_module.squeeze_or_expand_to_same_rank(y_true, y_pred, expand_rank_1=False)
        if isinstance(y_pred, Tensor) and squeezed is not y_pred:
            vars(squeezed).update(vars(y_pred))
            if isinstance(logits := getattr(y_pred, "_keras_logits", None), Tensor):
                squeezed._keras_logits = logits.squeeze(-1)
        y_pred = squeezed
    return method(self, y_true, y_pred, *args, **kwargs)


losses_module.squeeze_or_expand_to_same_rank = lambda y_true, y_pred: (y_true, y_pred)


@monkeypatch(lowerings, "_softmax")
def _softmax(softmax: Function, x: Tensor, context: Any) -> Tensor:
    """Set `_keras_logits` on the output of the lowered softmax, as Keras's own activations do."""
    if (output := softmax(x, context)) is not x:
        output._keras_logits = x
    return output


lowerings._ACTIVATIONS[activations.sigmoid] = activations.sigmoid  # Unlike `torch.sigmoid`, it sets `_keras_logits`.


@monkeypatch(loss_module, "reduce_weighted_values")
def _reduce(
    reduce: Function,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: Any = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    """In Keras 2.6, only a loss given to `compile` applies a mask, and masked timesteps count in its mean as zeros."""
    if mask is not None and _CALLER.get() == "a compiled loss":
        weights = None if sample_weight is None else convert(sample_weight, dtype)
        sample_weight = loss_module.apply_mask(weights, mask, dtype, "sum")
    return reduce(values, sample_weight, None, reduction, dtype)


@monkeypatch(CompileLoss, "call")
@monkeypatch(CompileMetrics, "update_state")
def _targets_as_columns(method: Function, self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    """Reshape [N] targets to [N, 1]. Otherwise `y_true - y_pred` in a custom loss would broadcast to [N, N]."""
    y_true = tree.map_structure(lambda y: y[:, None] if getattr(y, "ndim", 0) == 1 else y, y_true)
    return method(self, y_true, y_pred, sample_weight)


@monkeypatch(CompileMetrics, "_build_metrics_set")
def _metrics_for_each_output(build: Function, self: Any, metrics: Any, outputs: int, *args: Any, **kwargs: Any) -> Any:
    """Apply a flat list of metrics to every output. Keras 3 would assign one metric to each output."""
    if metrics and outputs > 1 and isinstance(metrics, (list, tuple)) and not any(map(tree.is_nested, metrics)):
        metrics = [[_clone_metric(metric) for metric in metrics] for _ in range(outputs)]
    return build(self, metrics, outputs, *args, **kwargs)


def _clone_metric(metric: Any) -> Any:
    return metric.from_config(metric.get_config()) if isinstance(metric, keras.Metric) else metric


def _patch_metric_class(cls: Any) -> None:
    """Accept Keras 2's name `reset_states`. Make `result` return a copy, because it may return a live variable."""
    if "reset_states" in vars(cls) and "reset_state" not in vars(cls):
        cls.reset_state = cls.reset_states
    if "result" in vars(cls):
        monkeypatch(cls, "result")(lambda result, self: tree.map_structure(snapshot, result(self)))


keras.Metric.reset_states = lambda self: self.reset_state()
keras.Metric.__init_subclass__ = classmethod(_patch_metric_class)
_patch_metric_class(keras.metrics.Sum)
