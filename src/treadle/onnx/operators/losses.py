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
    sample_weights = weights[labels.long() * kept] * kept
    losses = F.nll_loss(x, labels.long(), ignore_index=ignore_index, reduction="none") * sample_weights
    return losses if reduction == "none" else losses.sum() / (sample_weights.sum() if reduction == "mean" else 1)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Tensor, labels: Tensor, weights: Tensor | None = None, *, reduction: _Reduction, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    log_probs = scores.log_softmax(1)
    loss = negative_log_likelihood(log_probs, labels, weights, reduction=reduction, ignore_index=ignore_index)
    return loss, log_probs
