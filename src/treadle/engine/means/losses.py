"""The calls that take a mean over a count of their own, and how each one's count follows from its arguments."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from treadle.engine.hardware import widest_float


def batch_mean(total: Tensor, count: Tensor | float) -> Tensor:
    """Return `total / count`, for a loss that averages over something other than samples, such as unpadded tokens.

    In a loss, metric or model that treadle runs, both are summed over the whole batch, however the plan cuts it. The
    result may be scaled and added to other terms.
    """
    if not torch.compiler.is_dynamo_compiling() and has_torch_function((total,)):
        return handle_torch_function(batch_mean, (total,), total, count)
    return total / count


def _count_labels(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    kept = target != ignore_index
    counts = kept if weight is None else weight.detach()[target.long() * kept] * kept
    return counts.sum(dtype=widest_float(target.device))


def _count_elements(target: Tensor, per: int = 1) -> Tensor:
    return target.new_full((), target.numel() // per, dtype=widest_float(target.device))


def _count_rows(target: Tensor) -> Tensor:
    return target.new_full((), target.shape[0], dtype=widest_float(target.device))


def _is_mean(reduction: str = "mean", size_average: bool | None = None, reduce: bool | None = None, **_: Any) -> bool:
    return reduction == "mean" if size_average is reduce is None else False not in (size_average, reduce)


def _cross_entropy(*tensors: Tensor, weight: Tensor | None = None, ignore_index: int | None = None, **rest: Any) -> Any:
    target = tensors[-1]
    if not _is_mean(**rest):
        return None
    if target.is_floating_point():  # Class probabilities, whose mean is not weighted.
        return _count_elements, target, target.shape[min(1, target.ndim - 1)]
    return _count_labels, target, weight, -100 if ignore_index is None else ignore_index


def _elementwise(output: Tensor, target: Tensor, **rest: Any) -> Any:
    if output.shape != target.shape:
        return None
    if rest.get("reduction") == "batchmean" and target.ndim:
        return _count_rows, target
    return (_count_elements, target) if _is_mean(**rest) else None


def _unweighted(output: Tensor, target: Tensor, weight: Tensor | None = None, **rest: Any) -> Any:
    return _elementwise(output, target, **rest) if weight is None else None


# For each loss function: takes its arguments, and returns (a function that counts, *its operands), or None for no mean.
COUNTED_LOSSES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((F.cross_entropy, F.nll_loss, getattr(F, "linear_cross_entropy", None)), _cross_entropy),
    **dict.fromkeys((F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div), _elementwise),
    **dict.fromkeys((F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss), _unweighted),
}
