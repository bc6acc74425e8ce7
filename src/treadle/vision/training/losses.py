"""Each task's training loss and training metrics, in torch. `Scores` computes the same losses in NumPy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.engine.core import constant
from treadle.vision.scoring.class_weights import UNWEIGHTED, Balance
from treadle.vision.scoring.multi_label import MultiLabel
from treadle.vision.scoring.regression import HUBER_DELTA, Regression
from treadle.vision.scoring.task import Task


class Loss(ABC):
    curvature: ClassVar[float]
    """An upper bound on the loss's second derivative in the outputs. It sets the linear probe's step size."""

    @property
    def metrics(self) -> Mapping[str, Callable[[Tensor, Any], Tensor]]:
        """A function for each name in `Task.training_metrics`."""
        return {}

    def of_batch(self, outputs: Tensor, target: Any, smoothing: float, balance: Balance) -> Tensor:
        """Return a micro-batch's training loss: its mean, or a value for each image."""
        return self.mixed(outputs, target, smoothing, balance)

    def mixed(self, outputs: Tensor, target: Any, smoothing: float, balance: Balance) -> Tensor:
        """Return each image's loss. With mixup or CutMix, `target` is (targets, other targets, weight)."""
        if isinstance(target, Tensor):
            return self.per_image(outputs, target, smoothing, balance)
        first, second = (self.per_image(outputs, each, smoothing, balance) for each in target[:2])
        return target[2] * first + (1 - target[2]) * second

    @abstractmethod
    def per_image(self, outputs: Tensor, targets: Tensor, smoothing: float, balance: Balance) -> Tensor: ...


def for_task(task: Task) -> Loss:
    if isinstance(task, Regression):
        return Huber(task)
    return BinaryCrossEntropy() if isinstance(task, MultiLabel) else CrossEntropy()


class CrossEntropy(Loss):
    curvature = 0.5

    @property
    def metrics(self) -> Mapping[str, Callable[[Tensor, Any], Tensor]]:
        return {"accuracy": _correct}

    def of_batch(self, outputs: Tensor, target: Any, smoothing: float, balance: Balance) -> Tensor:
        if isinstance(target, Tensor) and not balance.weights:  # The fused mean, which stored runs were trained with.
            return F.cross_entropy(_adjusted(outputs, balance), target, label_smoothing=smoothing)
        return super().of_batch(outputs, target, smoothing, balance)

    def per_image(self, outputs: Tensor, targets: Tensor, smoothing: float, balance: Balance) -> Tensor:
        losses = F.cross_entropy(_adjusted(outputs, balance), targets, reduction="none", label_smoothing=smoothing)
        return losses * constant(balance.weights, losses)[targets] if balance.weights else losses


class BinaryCrossEntropy(Loss):
    """Summed over the labels."""

    curvature = 0.25

    def per_image(self, outputs: Tensor, targets: Tensor, smoothing: float, balance: Balance) -> Tensor:
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        soft = targets.to(outputs.dtype) * (1 - smoothing) + smoothing / 2
        losses = F.binary_cross_entropy_with_logits(outputs, soft, reduction="none")
        if balance.weights:
            losses = losses * torch.where(targets > 0, constant(balance.weights, losses), 1)
        return losses.sum(-1)


class Huber(Loss):
    """Summed over the standardised targets."""

    curvature = 1.0

    def __init__(self, task: Regression) -> None:
        self._task = task

    @property
    def metrics(self) -> Mapping[str, Callable[[Tensor, Any], Tensor]]:
        return {"mae": self._absolute_errors}

    def mixed(self, outputs: Tensor, target: Any, smoothing: float, balance: Balance) -> Tensor:
        return self.per_image(outputs, _blended(target), 0, UNWEIGHTED)

    def per_image(self, outputs: Tensor, targets: Tensor, smoothing: float, balance: Balance) -> Tensor:
        dtype = torch.promote_types(outputs.dtype, torch.float32)
        return F.huber_loss(outputs.to(dtype), targets.to(dtype), reduction="none", delta=HUBER_DELTA).sum(-1)

    def _absolute_errors(self, outputs: Tensor, target: Any) -> Tensor:
        """The predictions are those of `Regression.activation`."""
        true = self._in_units(_blended(target))
        values = self._in_units(outputs.to(true.dtype))
        if any(self._task.graded):
            values = values - constant(self._task.pull, values) * (math.tau * values).sin()
        return (values - true).abs().mean(-1)

    def _in_units(self, values: Tensor) -> Tensor:
        return values * constant(self._task.std, values) + constant(self._task.mean, values)


def _adjusted(logits: Tensor, balance: Balance) -> Tensor:
    return logits + constant(balance.offsets, logits) if balance.offsets else logits


def _correct(logits: Tensor, target: Any) -> Tensor:
    """Return whether each prediction is right. A mixup or CutMix image counts as the class with the larger weight."""
    return logits.argmax(-1) == (target if isinstance(target, Tensor) else target[0].where(target[2] >= 0.5, target[1]))


def _blended(target: Any) -> Tensor:
    """Return the targets. Those of a mixup or CutMix image are the weighted mean of its two images' targets."""
    return target if isinstance(target, Tensor) else torch.lerp(target[1], target[0], target[2][:, None])
