"""The linear probe: a linear head on frozen features, with an L2 penalty chosen by cross-validation.

The heads for all folds and penalties train together as one model on the engine, with full-batch updates. The features
are standardised and rotated to their principal axes (PCA), so the step size can be scaled to the curvature along each
axis. With that preconditioning, a hundred updates do the work of many thousands of plain gradient descent.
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
from treadle.vision.data.dataset import Labels
from treadle.vision.data.splits.sampling import NO_FOLD, Indices
from treadle.vision.networks.network import LinearHead
from treadle.vision.scoring.class_weights import UNWEIGHTED, Balance
from treadle.vision.scoring.task import Task
from treadle.vision.training.losses import for_task

STRENGTHS = tuple(np.geomspace(1e-2, 3e-6, 7).tolist())
"""The L2 penalties to try, for features whose variances sum to about 1."""
UPDATES = 100
_VALUES_IN_MICRO_BATCH = 1 << 24
Mask = NDArray[np.bool_]


class Hyperparameters(NamedTuple):
    validation_loss: float
    width: int
    """The head reads `features[:, :width]`."""
    strength: float


class _PrincipalAxes(NamedTuple):
    mean: Tensor
    directions: Tensor
    """The projection, of shape [features, axes], with the standardisation folded in."""
    variances: Tensor


class LinearProbe:
    """Fits linear heads, with an L2 penalty, to one set of features.

    Args:
        weights: A loss weight for each image, so that a class-balanced sample stands for the full dataset.
        prior: An earlier head. The L2 penalty pulls the weights towards it instead of towards zero.
        prior_is_independent: True if `prior` never trained on these images, so that cross-validation may use it.
        balance: How the loss treats unequal classes.
    """

    def __init__(
        self,
        task: Task,
        features: Tensor,
        labels: Labels,
        weights: NDArray[np.float64],
        prior: LinearHead | None = None,
        *,
        prior_is_independent: bool = False,
        balance: Balance = UNWEIGHTED,
    ) -> None:
        if balance.weights and labels.ndim == 1:  # As image weights they shape the axes too, so the steps stay large.
            weights, balance = weights * np.array(balance.weights)[labels], balance._replace(weights=())
        self._task, self._task_loss, self._balance = task, for_task(task), balance
        self._prior = prior
        self._prior_is_independent = prior_is_independent
        self._features = features
        self._labels = torch.from_numpy(task.encode(labels))
        self._weights = torch.from_numpy(weights / weights.sum()).float()
        self._axes = cache(lambda width: world_group().from_rank_zero(lambda: self._principal_axes(width)))

    def choose(self, folds: Indices, widths: Sequence[int], budget: float) -> Hyperparameters:
        """Pick the width and penalty by cross-validation, on as many folds as `budget` multiplies per update allow."""
        count, fold_ids = len(folds), np.unique(folds[folds != NO_FOLD])
        cost = count * min(count, max(widths)) * len(self._task.names) * len(STRENGTHS)
        held_out = [folds == fold for fold in fold_ids[: max(int(budget / cost), 1)]]
        if not held_out:
            return Hyperparameters(math.inf, widths[0], STRENGTHS[len(STRENGTHS) // 2])
        choices, held_weight = [], float(self._weights[torch.from_numpy(np.any(held_out, 0))].sum())
        for width in widths:
            heads = self._fit(width, [(~mask, strength) for strength in STRENGTHS for mask in held_out])
            for strength in STRENGTHS:
                total = sum(self._loss(next(heads), mask) for mask in held_out)
                choices.append(Hyperparameters(total / held_weight, width, strength))
        return min(choices)

    def fit(self, choice: Hyperparameters, held_out: Sequence[Mask] = ()) -> list[LinearHead]:
        """Return a head fitted on all images, then one fitted without each mask of `held_out`."""
        masks = [np.ones(len(self._labels), bool), *(~mask for mask in held_out)]
        return list(self._fit(choice.width, [(mask, choice.strength) for mask in masks]))

    def _loss(self, head: LinearHead, mask: Mask) -> float:
        rows = torch.from_numpy(mask)
        losses = self._task_loss.per_image(head(self._features[rows]), self._labels[rows], 0, self._balance)
        return float(losses @ self._weights[rows])

    def _fit(self, width: int, problems: Sequence[tuple[Mask, float]]) -> Iterator[LinearHead]:
        axes, outputs, prior = self._axes(width), len(self._task.names), self._prior
        uses_prior = [self._prior_is_independent or bool(mask.all()) for mask, _ in problems]
        weights = torch.stack([self._weights * torch.from_numpy(mask) for mask, _ in problems], 1)
        totals = weights.sum(0)
        strengths = torch.tensor([strength for _, strength in problems])
        # The padded last axis is the bias, which has no penalty.
        penalties = strengths * F.pad(torch.ones_like(axes.variances), (0, 1))[:, None]
        variances = F.pad(axes.variances, (0, 1), value=1)[:, None]
        # Leaving images out can raise the curvature, so raise the bound for heads with under 80% of the weight.
        curvatures = self._task_loss.curvature * variances * (0.8 / totals).clamp(min=1)
        curvatures = curvatures[..., None] * torch.tensor(self._balance.weights or [1]).clamp(min=1)
        heads = _Heads(
            (curvatures + penalties[..., None]).rsqrt(), penalties, torch.tensor(uses_prior).float(), outputs
        )
        inputs = F.pad((self._features[:, :width] - axes.mean) @ axes.directions, (0, 1), value=1)
        offsets = prior(self._features) if prior else torch.zeros(len(inputs), 1)
        self._train(heads, (inputs, offsets), weights / totals)
        for solution, add_prior in zip(heads.weights().detach().cpu().unbind(1), uses_prior, strict=True):
            kernel = (axes.directions @ solution[:-1]).T
            head = LinearHead(F.pad(kernel, (0, self._features.shape[1] - width)), solution[-1] - kernel @ axes.mean)
            yield (LinearHead(head.weight + prior.weight, head.bias + prior.bias) if prior and add_prior else head)

    def _train(self, heads: "_Heads", inputs: tuple[Tensor, Tensor], weights: Tensor) -> None:
        count, replicas = len(weights), world_group().size
        accumulation = math.ceil(count * heads.scaled[0].numel() / (_VALUES_IN_MICRO_BATCH * replicas))
        size = math.ceil(count / (accumulation * replicas))
        # Pad the last micro-batch with rows of weight 0.
        rows = torch.arange(size * accumulation * replicas)
        weights = F.pad(weights, (0, 0, 0, len(rows) - count)) * len(rows)
        update = [
            (tuple(x[part % count] for x in inputs), (self._labels[part % count], weights[part]))
            for part in rows.split(size)
        ]

        def loss(output: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor]) -> Tensor:
            (outputs, penalty), (labels, weights) = output, target
            repeated = labels.repeat_interleave(outputs.shape[1], 0)
            losses = self._task_loss.per_image(outputs.flatten(0, 1), repeated, 0, self._balance)
            return (losses.view_as(weights) * weights).sum(1) + penalty

        optimizer = torch.optim.SGD(heads.parameters(), lr=1, momentum=0.9, nesterov=True)
        plan = Plan(size, accumulation=accumulation, replicas=replicas, precision="32.32", compile="off")
        Trainer(heads, loss, optimizer, plan).run(update * UPDATES)

    def _principal_axes(self, width: int) -> _PrincipalAxes:
        mean = self._weights @ self._features[:, :width]
        centred = self._features[:, :width] - mean
        variances = self._weights @ centred.square()
        # Standardise. The terms added to the variances keep a feature that barely varies from being amplified.
        scale = ((variances + 0.01 * variances.mean() + 1e-6 * mean.square() + 1e-20) * width).rsqrt()
        x = centred * scale * self._weights.sqrt()[:, None]
        few = len(x) < width  # With fewer images than features, decompose the smaller Gram matrix.
        values, vectors = torch.linalg.eigh((x @ x.T if few else x.T @ x).double())
        kept = values > 1e-7
        values, vectors = values[kept].float(), vectors[:, kept].float()
        return _PrincipalAxes(mean, scale[:, None] * (x.T @ vectors * values.rsqrt() if few else vectors), values)


class _Heads(nn.Module):
    """Many linear heads on one input. `offsets`, the prior's logits, are added for the heads in `uses_prior`."""

    preconditioner: Tensor
    penalties: Tensor
    uses_prior: Tensor

    def __init__(self, preconditioner: Tensor, penalties: Tensor, uses_prior: Tensor, outputs: int) -> None:
        super().__init__()
        self.scaled = nn.Parameter(torch.zeros(*penalties.shape, outputs))
        self.register_buffer("preconditioner", preconditioner, persistent=False)
        self.register_buffer("penalties", penalties[..., None], persistent=False)
        self.register_buffer("uses_prior", uses_prior[:, None], persistent=False)

    def weights(self) -> Tensor:
        """Return the weights, of shape [axes, heads, outputs]."""
        return self.scaled * self.preconditioner

    def forward(self, inputs: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.weights()
        outputs = (inputs @ weights.flatten(1)).unflatten(1, weights.shape[1:])
        outputs = outputs + offsets[:, None] * self.uses_prior
        return outputs, ((self.penalties * weights.square()).sum() / 2).expand(len(inputs))
