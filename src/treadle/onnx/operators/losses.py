"""Losses."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from treadle.onnx.registry import operator

_Reduction = Literal["none", "sum", "mean"]


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor, labels: Tensor, weights: Tensor | None = None, *, reduction: _Reduction, ignore_index: int = -100
) -> Tensor:
    if weights is None:
        return F.nll_loss(x, labels.long(), ignore_index=ignore_index, reduction=reduction)
    # torch's kernel takes class weights too, but has no gradient for them.
    kept = labels != ignore_index
    shares = weights[labels.long() * kept] * kept
    losses = F.nll_loss(x, labels.long(), ignore_index=ignore_index, reduction="none") * shares
    return losses if reduction == "none" else losses.sum() / (shares.sum() if reduction == "mean" else 1)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Tensor, labels: Tensor, weights: Tensor | None = None, *, reduction: _Reduction, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    logs = scores.log_softmax(1)
    return negative_log_likelihood(logs, labels, weights, reduction=reduction, ignore_index=ignore_index), logs
