"""The student's loss for each image, from its label, the teacher's outputs and the teacher's features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.vision.data.dataset import TaskName
from treadle.vision.scoring.regression import HUBER_DELTA

_FEATURE_SCALE = {"single-label": 1.0, "multi-label": 1.0, "regression": HUBER_DELTA}
"""The Huber loss's gradient is at most its delta, where a cross-entropy's is at most 1."""


@dataclass(frozen=True)
class DistillationLoss:
    """(1 - weight) * label loss + weight * `soft_loss` + feature_weight * the features' mean squared error.

    An image without a label lacks the first term. No term compares images, so micro-batches do not change the update.
    """

    task: TaskName
    outputs: int
    """The number of the model's outputs. Any further columns are features, both the student's and the teacher's."""
    label_loss: Callable[[Tensor, Any], Tensor]
    """Returns a loss for each image."""
    weight: float
    temperature: float
    feature_weight: float

    def per_image(self, student: Tensor, target: tuple[Any, Tensor, Tensor]) -> Tensor:
        (labels, is_labelled, teacher), count = target, self.outputs
        student = student.to(teacher.dtype)
        loss = (1 - self.weight) * is_labelled.to(student.dtype) * self.label_loss(student[:, :count], labels)
        loss = loss + self.weight * soft_loss(self.task, student[:, :count], teacher[:, :count], self.temperature)
        if student.shape[1] > count:
            errors = (student[:, count:] - teacher[:, count:]).square().mean(1)
            loss = loss + self.feature_weight * _FEATURE_SCALE[self.task] * errors
        return loss


def soft_loss(task: TaskName, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Return T² KL(teacher || student) at temperature T, summed over any labels, or for regression the Huber loss."""
    if task == "regression":
        return F.huber_loss(student, teacher, reduction="none", delta=HUBER_DELTA).sum(1)
    if task == "multi-label":  # A sigmoid is a softmax over the logit and 0.
        student, teacher = (torch.stack([x, torch.zeros_like(x)], -1) for x in (student, teacher))
    log_student, log_teacher = ((x / temperature).log_softmax(-1) for x in (student, teacher))
    return temperature**2 * (log_teacher.exp() * (log_teacher - log_student)).flatten(1).sum(1)


def on_labels(metric: Callable[[Tensor, Any], Tensor], outputs: int, student: Tensor, target: Any) -> Tensor:
    """Compute a training metric of the task from a student's output and target."""
    return metric(student[:, :outputs], target[0])
