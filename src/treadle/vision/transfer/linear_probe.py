"""The linear probe: a head on fixed features, with an L2 penalty that cross-validation chooses.

The heads of all folds and penalties are one model on the engine, and each update takes the whole set. The features
are standardised and turned to their principal axes, where a step can be scaled to the curvature along each axis.
So a hundred updates do what would take plain gradient descent many thousands.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from treadle.engine.distributed import world_group
from treadle.engine.plan import Plan
from treadle.engine.trainer import Trainer
from treadle.vision.data.splits.sampling import UNSCORED, Indices
from treadle.vision.networks.network import Linear
from treadle.vision.scoring.task import Labels, Task

STRENGTHS = tuple(np.geomspace(1e-2, 3e-6, 7).tolist())
"""Of the penalty, on features whose variances sum to about 1."""
UPDATES = 100
_VALUES_IN_MICRO_BATCH = 1 << 24
Mask = NDArray[np.bool_]


class Choice(NamedTuple):
    loss: float
    """Out of fold."""
    width: int
    """The leading features that the head reads."""
    strength: float


class _Axes(NamedTuple):
    mean: Tensor
    directions: Tensor
    """[features, axes]. They include the standardisation."""
    variances: Tensor


class Probe:
    """Fits heads to one set of features.

    Args:
        weights: How many images of the whole set each of these stands for.
        prior: What the penalty pulls the head towards, in place of zero.
        unseen: Whether the prior was fitted without these images. If not, heads that are scored do without it.
    """

    def __init__(
        self,
        task: Task,
        features: Tensor,
        labels: Labels,
        weights: NDArray[np.float64],
        prior: Linear | None = None,
        *,
        unseen: bool = False,
    ) -> None:
        self._task = task
        self._prior = prior
        self._unseen = unseen
        self._features = features
        self._labels = torch.from_numpy(labels)
        self._weights = torch.from_numpy(weights / weights.sum()).float()
        self._axes = cache(lambda width: world_group().from_rank_zero(lambda: self._principal_axes(width)))

    def choose(self, folds: Indices, widths: Sequence[int], work: float) -> Choice:
        """Return the best width and penalty, over as many folds as `work` multiplications an update allow."""
        count, names = len(folds), np.unique(folds[folds != UNSCORED])
        cost = count * min(count, max(widths)) * len(self._task.names) * len(STRENGTHS)
        held = [folds == name for name in names[: max(int(work / cost), 1)]]
        if not held:
            return Choice(math.inf, widths[0], STRENGTHS[len(STRENGTHS) // 2])
        choices = []
        for width in widths:
            heads = self._fit(width, [(~mask, strength) for strength in STRENGTHS for mask in held])
            for strength in STRENGTHS:
                total = sum(self._loss(next(heads), mask) for mask in held)
                choices.append(
                    Choice(total / float(self._weights[torch.from_numpy(np.any(held, 0))].sum()), width, strength)
                )
        return min(choices)

    def fit(self, choice: Choice, held: Sequence[Mask] = ()) -> list[Linear]:
        """Return a head for all images, and one without each held-out set."""
        masks = [np.ones(len(self._labels), bool), *(~mask for mask in held)]
        return list(self._fit(choice.width, [(mask, choice.strength) for mask in masks]))

    def _loss(self, head: Linear, mask: Mask) -> float:
        rows = torch.from_numpy(mask)
        return float(self._task.losses(head(self._features[rows]), self._labels[rows]) @ self._weights[rows])

    def _fit(self, width: int, problems: Sequence[tuple[Mask, float]]) -> Iterator[Linear]:
        axes, outputs, prior = self._axes(width), len(self._task.names), self._prior
        informed = [self._unseen or bool(mask.all()) for mask, _ in problems]
        weights = torch.stack([self._weights * torch.from_numpy(mask) for mask, _ in problems], 1)
        shares = weights.sum(0)
        # The last axis is the bias, which has no penalty. Leaving images out can raise the curvature.
        penalties = (
            torch.tensor([strength for _, strength in problems])
            * F.pad(torch.ones_like(axes.variances), (0, 1))[:, None]
        )
        curvatures = (
            self._task.curvature * F.pad(axes.variances, (0, 1), value=1)[:, None] * (0.8 / shares).clamp(min=1)
        )
        heads = _Heads((curvatures + penalties).rsqrt(), penalties, torch.tensor(informed).float(), outputs)
        inputs = F.pad((self._features[:, :width] - axes.mean) @ axes.directions, (0, 1), value=1)
        offsets = prior(self._features) if prior else torch.zeros(len(inputs), 1)
        self._descend(heads, (inputs, offsets), weights / shares)
        for number, found in enumerate(heads.weights().detach().cpu().unbind(1)):
            kernel = (axes.directions @ found[:-1]).T
            head = Linear(F.pad(kernel, (0, self._features.shape[1] - width)), found[-1] - kernel @ axes.mean)
            yield Linear(head.weight + prior.weight, head.bias + prior.bias) if prior and informed[number] else head

    def _descend(self, heads: "_Heads", inputs: tuple[Tensor, Tensor], weights: Tensor) -> None:
        count, replicas = len(weights), world_group().size
        accumulation = math.ceil(count * heads.scaled[0].numel() / (_VALUES_IN_MICRO_BATCH * replicas))
        size = math.ceil(count / (accumulation * replicas))
        # Rows of no weight fill the last micro-batch.
        rows = torch.arange(size * accumulation * replicas)
        weights = F.pad(weights, (0, 0, 0, len(rows) - count)) * len(rows)
        update = [
            (tuple(x[part % count] for x in inputs), (self._labels[part % count], weights[part]))
            for part in rows.split(size)
        ]

        def loss(output: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor]) -> Tensor:
            (outputs, penalty), (labels, weights) = output, target
            losses = self._task.losses(outputs.flatten(0, 1), labels.repeat_interleave(outputs.shape[1], 0))
            return (losses.view_as(weights) * weights).sum(1) + penalty

        optimizer = torch.optim.SGD(heads.parameters(), lr=1, momentum=0.9, nesterov=True)
        plan = Plan(size, accumulation=accumulation, replicas=replicas, precision="32.32", compile="off")
        Trainer(heads, loss, optimizer, plan).run(update * UPDATES)

    def _principal_axes(self, width: int) -> _Axes:
        mean = self._weights @ self._features[:, :width]
        centred = self._features[:, :width] - mean
        variances = self._weights @ centred.square()
        # A feature that hardly varies is not blown up.
        scale = ((variances + 0.01 * variances.mean() + 1e-6 * mean.square() + 1e-20) * width).rsqrt()
        x = centred * scale * self._weights.sqrt()[:, None]
        few = len(x) < width  # Then the Gram matrix is the smaller one.
        values, vectors = torch.linalg.eigh((x @ x.T if few else x.T @ x).double())
        kept = values > 1e-7
        values, vectors = values[kept].float(), vectors[:, kept].float()
        return _Axes(mean, scale[:, None] * (x.T @ vectors * values.rsqrt() if few else vectors), values)


class _Heads(nn.Module):
    """Many heads on one input. The offsets are added to the outputs of those that are `informed`."""

    steps: Tensor
    penalties: Tensor
    informed: Tensor

    def __init__(self, steps: Tensor, penalties: Tensor, informed: Tensor, outputs: int) -> None:
        super().__init__()
        self.scaled = nn.Parameter(torch.zeros(*steps.shape, outputs))
        self.register_buffer("steps", steps[..., None], persistent=False)
        self.register_buffer("penalties", penalties[..., None], persistent=False)
        self.register_buffer("informed", informed[:, None], persistent=False)

    def weights(self) -> Tensor:
        """[axes, heads, outputs]"""
        return self.scaled * self.steps

    def forward(self, inputs: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.weights()
        outputs = (inputs @ weights.flatten(1)).unflatten(1, weights.shape[1:])
        outputs = outputs + offsets[:, None] * self.informed
        return outputs, ((self.penalties * weights.square()).sum() / 2).expand(len(inputs))
