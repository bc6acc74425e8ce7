"""The loss and metrics of a compiled Keras model, as an engine `Objective`."""

from collections.abc import Iterator
from typing import Any

import keras
import torch
from keras import tree

from treadle.engine.core import Frame, Guarded, MicroBatch, Objective, Receiver, Tensors
from treadle.keras import masked_losses
from treadle.keras.program import KerasProgram

masked_losses.install()


class KerasObjective(Objective, Receiver):
    """Does what Keras's own `train_step` does between the forward and the backward pass.

    Metric variables live in the program's `metric_state`, so they accumulate over all replicas.
    """

    names = ("loss",)

    def __init__(self, model: keras.Model, program: KerasProgram, dtype: torch.dtype) -> None:
        super().__init__()
        self._model = model
        self._program = program
        self._custom_logs: dict[str, Any] = {}
        if dtype == torch.float64:
            for loss in self._losses():
                loss._dtype = "float64"

    def score(self, batch: MicroBatch, output: Any, frame: Frame) -> Tensors:
        model, (target, sample_weight), (predicted, masks) = self._model, batch.target, output
        for tensor, mask in zip(tree.flatten(predicted), masks, strict=True):
            if mask is not None:
                tensor._keras_mask = mask
        with self._program.stateless_scope("the loss or a metric", frame):
            # Restore each layer's `losses` to what a stock Keras forward pass would have left there.
            model._clear_losses()
            for layer, term in frame.layer_losses:
                layer.add_loss(term)
            loss = model._compute_loss(batch.inputs, target, predicted, sample_weight, training=frame.training)
            if self.only_counting:
                return {"loss": loss.sum()}
            with torch.no_grad():
                model._loss_tracker.update_state(loss.detach(), sample_weight=batch.samples)
                self._update_metrics(batch.inputs, target, tree.map_structure(_detach, predicted), sample_weight, frame)
        return {"loss": loss.sum() if loss.ndim else loss}

    def logs(self) -> dict[str, Any]:
        """Return the metrics' results. As in Keras, a custom `compute_metrics`' result is used if its keys differ."""
        with torch.no_grad():
            results = self._model.get_metrics_result()
        return dict(self._custom_logs) if self._custom_logs and self._custom_logs.keys() != results.keys() else results

    def guarded(self) -> list[Guarded]:
        metrics = list(_all_metrics(self._model.metrics))
        return [Guarded(part.name, part) for part in (*self._losses(), *metrics)]

    def _update_metrics(self, inputs: Any, target: Any, predicted: Any, sample_weight: Any, frame: Frame) -> None:
        model = self._model
        if type(model).compute_metrics is not keras.Model.compute_metrics:
            frame.send(self._receive_logs, model.compute_metrics(inputs, target, predicted, sample_weight))
        elif model._compile_metrics is not None:
            model._compile_metrics.update_state(target, predicted, sample_weight)

    def _receive_logs(self, by_replica: dict[int, Any], replicas: int) -> None:
        self._custom_logs = by_replica[max(by_replica)]

    def _losses(self) -> list[Any]:
        compile_loss = self._model._compile_loss
        return [] if compile_loss is None else [compile_loss, *(part.loss for part in compile_loss._flat_losses or ())]


def _detach(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    detached = tensor.detach()
    vars(detached).update(vars(tensor))  # Keeps `_keras_mask`.
    return detached


def _all_metrics(metrics: list[Any]) -> Iterator[Any]:
    for metric in metrics:
        yield metric
        yield from _all_metrics(getattr(metric, "metrics", []))
