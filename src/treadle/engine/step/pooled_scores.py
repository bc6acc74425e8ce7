"""Scores a whole dataset as if it were one batch, in one pass over it.

A score is a sum of per-sample terms and of means that have their own counts (`core/means.py`). Each batch reports these
apart, as numbers that add up over batches. Autograd, on a second copy of the few scalars that follow from a mean, gives
the mean's coefficient in the score.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import (
    MeanInterceptor,
    MicroBatch,
    Recipe,
    SafeDivide,
    Tensors,
    call_out_of_place,
    is_in_place,
    name_of,
    pytree,
    tensor_arguments,
)


class BatchScores(NamedTuple):
    per_sample: Tensors
    """Each score without its means."""
    totals: dict[tuple[str, str], Tensor]
    """By score and site, a mean's total times its coefficient in the score."""
    counts: Tensors


class ScoreSplitter(MeanInterceptor):
    def __init__(self, batches: Sequence[MicroBatch]) -> None:
        super().__init__(batches, {})
        self._means: dict[str, tuple[Tensor, Tensor, Tensor]] = {}
        self._twins = WeakIdKeyDictionary()  # Maps each tensor that follows from a mean to its differentiable copy.

    def divide(self, site: str, total: Tensor, count: Tensor, recipe: Recipe | None) -> Tensor:
        mean = SafeDivide.apply(total, count)
        with torch.inference_mode(False):
            self._twins[mean] = twin = mean.detach().clone().requires_grad_()
        self._means[site] = twin, total, count
        return mean

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not self._means or not any(x in self._twins for x in tensor_arguments((*args, *kwargs.values()))):
            return super().call(func, args, kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            twin_args, twin_kwargs = pytree.tree_map_only(Tensor, self._twin, (args, kwargs))
        result = super().call(func, args, kwargs)
        changed = args[0] if is_in_place(func) else result
        if isinstance(changed, Tensor) and changed.is_floating_point():
            with torch.inference_mode(False), torch.enable_grad():
                detaches = name_of(func) in ("detach", "detach_", "data")
                self._twins[changed] = twin_args[0] if detaches else call_out_of_place(func, twin_args, twin_kwargs)
        return result

    def split(self, scores: Tensors) -> BatchScores:
        """Take the means out of the scores. A score that is not linear in them, such as a perplexity, stays whole."""
        parts = BatchScores(dict(scores), {}, {site: count for site, (*_, count) in self._means.items()})
        means = [twin for twin, *_ in self._means.values()]
        for name, score in scores.items():
            if (twin := self._twins.get(score)) is None or not twin.requires_grad:
                continue
            with torch.inference_mode(False), torch.enable_grad():
                slopes = torch.autograd.grad(twin, means, create_graph=True, allow_unused=True)
            if not any(slope is not None and slope.requires_grad for slope in slopes):
                for (site, (mean, total, _)), slope in zip(self._means.items(), slopes, strict=True):
                    if slope is not None:
                        # An infinite mean also stays in `per_sample`, as subtracting it would leave NaN.
                        share = (slope.double() * mean.detach()).sum().nan_to_num(0, 0, 0)
                        parts.per_sample[name] = parts.per_sample[name].double() - share
                        parts.totals[name, site] = (slope.double() * total).sum()
        return parts

    def _twin(self, tensor: Tensor) -> Tensor:
        return self._twins[tensor] if tensor in self._twins else tensor.detach().clone()


class PooledScores:
    """Adds up `BatchScores`. A score that only some batches have is averaged over those."""

    def __init__(self) -> None:
        self.samples = 0
        self._samples = defaultdict[str, int](int)
        self._sums = BatchScores({}, {}, {})

    def add(self, samples: int, scores: BatchScores) -> None:
        self.samples += samples
        for name in scores.per_sample:
            self._samples[name] += samples
        _add(self._sums.per_sample, scores.per_sample, samples)
        _add(self._sums.totals, scores.totals, 1)
        _add(self._sums.counts, scores.counts, 1)

    def means(self) -> dict[str, float]:
        means = {name: total.item() / self._samples[name] for name, total in self._sums.per_sample.items()}
        for (name, site), total in self._sums.totals.items():
            count = self._sums.counts[site].item()
            means[name] += total.item() / count if count else math.nan
        return means


def _add(sums: dict[Any, Tensor], values: Mapping[Any, Tensor], weight: int) -> None:
    for key, value in values.items():
        sums[key] = sums.get(key, 0) + value.double() * weight
