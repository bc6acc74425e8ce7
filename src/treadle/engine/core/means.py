"""Makes a loss that divides by a count, such as that of the unpadded tokens, divide by the whole batch's count.

The engine averages micro-batches by their samples. So a mean `total / count` over a micro-batch of n samples becomes
`total / (n * density)`, where the density is the whole batch's count per sample. Sums of such means and of per-sample
terms then come out as on the whole batch. `step/densities.py` finds the densities.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from treadle.engine.core.provenance import Provenance, Recipe
from treadle.engine.core.rounding import HALF_DTYPES
from treadle.engine.core.tensors import MicroBatch, Tensors, per_sample_lists, tensors_in
from treadle.engine.core.trees import expand

IN_REENTRANT_CHECKPOINT = "reentrant"
"""Starts the site of a mean whose gradient comes from a recomputation, which no mode sees."""


def batch_mean(total: Tensor, count: Tensor | float) -> Tensor:
    """Return `total / count`, for a loss that averages over something other than samples, such as unpadded tokens.

    In a loss, metric or model that treadle runs, both are summed over the whole batch, however the plan cuts it. The
    result may be scaled and added to other terms.
    """
    if not torch.compiler.is_dynamo_compiling() and has_torch_function((total,)):
        return handle_torch_function(batch_mean, (total,), total, count)
    return total / count


class DensitySource(Protocol):
    def lookup(self, site: str, recipe: Recipe | None, densities: Tensor) -> Tensor:
        """Return the entry of `densities` for a site, or NaN if it is not known. `recipe` computes the site's count."""


class MeanInterceptor(TorchFunctionMode):
    """Passes each mean-reduced loss and each `batch_mean` to `divide`, as a total and a count.

    A *site* identifies one such mean across micro-batches and processes, by its call stack and its turn in a loop.
    """

    def __init__(self, batches: Sequence[MicroBatch], state: Tensors) -> None:
        super().__init__()
        self.stage = 0
        self.paused = False
        """Whether the model's code is in a stage that another process runs, whose means that process reports."""
        self.replica: int | None = None
        """The index in `batches` whose loss is being computed, or None while the model runs on all of them."""
        self._batches = batches
        self._calls = Counter[object]()
        self._provenance = Provenance()
        for name, tensor in state.items():
            self._provenance.add_source(tensor, name)
        for batch in batches:
            tree = expand((batch.inputs, batch.target))
            alone = {id(tensor) for tensor in tensors_in(per_sample_lists(tree, batch.samples))}
            for index, tensor in enumerate(tensors_in(tree)):
                self._provenance.add_source(
                    tensor, index, batch_first=id(tensor) not in alone, one_sample=id(tensor) in alone
                )

    @property
    def samples(self) -> int:
        if self.replica is None:
            return sum(batch.samples for batch in self._batches)
        return self._batches[self.replica].samples

    def regrouping(self) -> AbstractContextManager[None]:
        """Return a context for copying, joining or splitting micro-batches, which changes no sample's count."""
        return self._provenance.inheriting()

    def divide(self, site: str, total: Tensor, count: Tensor, recipe: Recipe | None) -> Tensor:
        raise NotImplementedError

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        self._provenance.record(func, args, kwargs, result, self.samples)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return self.call(func, args, kwargs)
        if func is batch_mean:
            total, count = args
            counted: Any = (
                _as_count,
                count if isinstance(count, Tensor) else total.new_full((), count, dtype=torch.float64),
            )
        elif func in _COUNTED and (counted := _COUNTED[func](*args, **kwargs)):
            reduction = "none" if args[0].dtype in HALF_DTYPES else "sum"  # A 16-bit sum would overflow.
            legacy = dict.fromkeys(kwargs.keys() & {"size_average", "reduce"})
            total = func(*args, **kwargs | legacy | {"reduction": reduction})
        else:
            return self.call(func, args, kwargs)
        counter, *operands = counted
        if self._provenance.of(operands[0]).one_sample:
            return self.call(func, args, kwargs)  # A loop over the samples: each has its own mean on any batch.
        count = counter(*operands)
        self._provenance.record(counter, tuple(operands), {}, count, self.samples)
        recipe = self._provenance.of(count).recipe
        wide = total.to(torch.promote_types(total.dtype, torch.float32))
        summed = wide if func is batch_mean else wide.sum()
        mean = self.divide(self._site(), summed, count, recipe if isinstance(recipe, Recipe) else None)
        return self.call(Tensor.to, (mean, total.dtype), {}) if total.dtype in HALF_DTYPES else mean

    def _site(self) -> str:
        calls, prefix = [], ""
        frame: FrameType | None = sys._getframe()
        while frame and not (module := frame.f_globals.get("__name__", "")).startswith("treadle.engine.step"):
            if not module.startswith(("torch.", "treadle.")):
                calls.append((frame.f_code.co_qualname, frame.f_lineno))
            elif frame.f_code.co_qualname == "CheckpointFunction.forward":
                prefix = IN_REENTRANT_CHECKPOINT
            frame = frame.f_back
        stack = f"{prefix}{zlib.crc32(repr((calls, self.stage, self.replica is None)).encode())}"
        self._calls[stack, self.replica] += 1
        return f"{stack}.{self._calls[stack, self.replica]}"


class WholeBatchMeans(MeanInterceptor):
    """Divides each mean by the density in `MicroBatch.densities`, or by its own count where that is NaN."""

    def __init__(self, batches: Sequence[MicroBatch], state: Tensors, source: DensitySource) -> None:
        super().__init__(batches, state)
        self._source = source
        self.counts: list[tuple[str, Tensor]] = []
        """For each mean, its site and a tensor of (its count, its own density, the density that was used)."""

    def divide(self, site: str, total: Tensor, count: Tensor, recipe: Recipe | None) -> Tensor:
        densities = self._batches[0].densities
        assert densities is not None
        density = self._source.lookup(site, recipe, densities)
        unknown, own = density.isnan(), count / self.samples
        self.counts.append((site, torch.stack([count, own, torch.where(unknown, own, density)])))
        return SafeDivide.apply(total, torch.where(unknown, count, density * self.samples))


class SafeDivide(torch.autograd.Function):
    """Divides by a constant, and gives 0 for 0. It saves no tensor, so a checkpoint's recomputation can omit it."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, divisor: Tensor) -> Tensor:
        ctx.divisor = divisor.where(divisor != 0, torch.inf).to(total.dtype)
        return total / ctx.divisor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient / ctx.divisor, None


def _as_count(count: Tensor) -> Tensor:
    return count.detach().reshape(()).to(torch.float64, copy=True)


def _count_labels(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    kept = target != ignore_index
    return (kept if weight is None else weight.detach()[target.long() * kept] * kept).sum(dtype=torch.float64)


def _count_elements(target: Tensor, per: int = 1) -> Tensor:
    return target.new_full((), target.numel() // per, dtype=torch.float64)


def _count_rows(target: Tensor) -> Tensor:
    return target.new_full((), target.shape[0], dtype=torch.float64)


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
_COUNTED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((F.cross_entropy, F.nll_loss, getattr(F, "linear_cross_entropy", None)), _cross_entropy),
    **dict.fromkeys((F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div), _elementwise),
    **dict.fromkeys((F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss), _unweighted),
}
