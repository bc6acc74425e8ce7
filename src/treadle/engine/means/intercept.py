"""Intercepts each mean that has a count of its own, such as that of the unpadded tokens, and reports it.

The engine averages micro-batches by their samples. So a mean `total / count` over a micro-batch of n samples becomes
`total / (n * density)`, where the density is the whole batch's count per sample. Sums of such means and of per-sample
terms then come out as on the whole batch. A mean that the loss uses non-linearly, as in an RMSE, keeps that gradient
but takes the whole batch's value. `pooling.py` decides which means are treated so.
"""

import functools
import itertools
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.engine.core import (
    HALF_DTYPES,
    MicroBatch,
    Tensors,
    expand,
    in_function_transform,
    name_of,
    per_sample_lists,
    tensors_in,
)
from treadle.engine.hardware import widest_float
from treadle.engine.means.derivations import count_derivation, slope_derivation
from treadle.engine.means.formulas import Formula, Formulas
from treadle.engine.means.losses import COUNTED_LOSSES, batch_mean
from treadle.engine.means.pooling import IN_REENTRANT_CHECKPOINT, UNUSED, Mean, Report, Site
from treadle.engine.means.provenance import Provenance, Recipe, sources_of
from treadle.engine.means.quotients import Quotients
from treadle.errors import DimensionError

Lookup = Callable[[str, Recipe | None, Tensor], Tensor]
"""Takes a site, the recipe of its count and `MicroBatch.densities`. Returns (density, value), each NaN for its own."""


class _Seen(NamedTuple):
    site: Site
    mean: Tensor
    numbers: Tensor
    recipe: Recipe | None


class MeanInterceptor(TorchFunctionMode):
    """Without a `lookup`, each mean divides by its own count, except that it gives 0 for a count of 0."""

    def __init__(self, batches: Sequence[MicroBatch], state: Tensors, lookup: Lookup | None = None) -> None:
        super().__init__()
        self.stage = 0
        self.paused = False
        """Whether the model's code is in a stage that another process runs, whose means that process reports."""
        self._batches, self._lookup = batches, lookup
        self._replica: int | None = None
        self._seen: dict[int | None, dict[str, _Seen]] = {None: {}}
        """By replica, with None for the model, which runs on all of them."""
        self._slopes: dict[tuple[int | None, str], tuple[Tensor, bool, Formula]] = {}
        self._calls = Counter[object]()
        self._busy = False
        self._provenance, self._quotients, self._formulas = Provenance(), Quotients(), Formulas()
        for name, tensor in state.items():
            self._provenance.add_source(tensor, name)
        for batch in batches:
            tree = expand((batch.inputs, batch.target))
            alone = {id(tensor) for tensor in tensors_in(per_sample_lists(tree, batch.samples))}
            for index, tensor in enumerate(tensors_in(tree)):
                self._provenance.add_source(
                    tensor, index, batch_first=id(tensor) not in alone, some_rows=id(tensor) in alone
                )

    def regrouping(self) -> AbstractContextManager[None]:
        """Return a context for copying, joining or splitting micro-batches, which changes no sample's count."""
        return self._provenance.inheriting()

    def describe(self, output: Any) -> list[tuple[bool, bool]] | None:
        """Return what `add_output` needs to know of each tensor, or None if the model has a part in a mean."""
        if self.means() or not all(tensor.ndim for tensor in tensors_in(output)):
            return None
        return [self._provenance.of(tensor)[1:] for tensor in tensors_in(output)]

    def add_output(self, output: Any, description: Sequence[tuple[bool, bool]]) -> None:
        """Take in the output of a model that ran under another interceptor."""
        for index, (tensor, (first, some)) in enumerate(zip(tensors_in(output), description, strict=True)):
            self._provenance.add_source(tensor, ("output", index), batch_first=first, some_rows=some)

    def is_summed_loss(self, value: Tensor) -> bool:
        return self._quotients.is_summed_loss(value)

    def begin_scoring(self, replica: int) -> None:
        self._replica, self._seen[replica] = replica, {}

    def end_scoring(self, scores: Tensors) -> dict[str, Formula]:
        """Note how the scores depend on the means, and return the formula of each one that does."""
        formulas = {name: formula for name, score in scores.items() if (formula := self._formulas.get(score))}
        means, self._busy = self.means(), True
        try:
            for formula in formulas.values():
                for site, (slope, varies) in formula.slopes(means).items():
                    owner = self._replica if site in self._seen[self._replica] else None
                    self._slopes.setdefault((owner, site), (slope, varies, formula))
        finally:
            self._busy = False
        return formulas

    def means(self) -> Tensors:
        """Return the model's means and the current replica's, by site."""
        return {name: seen.mean for scope in (None, self._replica) for name, seen in self._seen[scope].items()}

    def reports(self, new_state: Tensors | None = None) -> list[Report]:
        """With the pass's `new_state`, the reports from a GPU have their derivations."""
        unstable = functools.cache(lambda: self._unstable_sources(new_state or {}))

        def described(replica: int | None, seen: _Seen) -> Mean:
            unused = seen.numbers.new_full((), torch.nan), False, None
            slope, nonlinear, formula = self._slopes.get((replica, seen.site.name), unused)
            numbers = torch.cat([seen.numbers, slope.to(seen.numbers.dtype).reshape(1)])
            mean = Mean(seen.site, nonlinear, formula is None or formula.scalar, numbers)
            if new_state is None or numbers.is_cpu:
                return mean
            # A replay counts each micro-batch alone, but the model counts a whole norm group.
            is_joined = replica is None and len(self._batches) > 1
            recipe = seen.recipe if not is_joined and sources_of(seen.recipe).isdisjoint(unstable()) else None
            return mean._replace(
                count_derivation=count_derivation(recipe) if recipe else None,
                slope_derivation=slope_derivation(formula) if formula else UNUSED,
            )

        return [
            Report(
                (self.stage, replica is None), self._samples(replica), [described(replica, x) for x in means.values()]
            )
            for replica, means in self._seen.items()
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._busy:
            return func(*args, **kwargs)
        if not self.paused and (mean := self._intercept(func, args, kwargs)) is not None:
            return mean
        result = self._formulas.call(func, args, kwargs)
        self._provenance.record(func, args, kwargs, result)
        if isinstance(result, Tensor) and not result.ndim:
            self._quotients.record(func, args, kwargs, result)
        return result

    def _intercept(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        counted: Any
        if func is batch_mean:
            total, count = args
            count = count if isinstance(count, Tensor) else total.new_full((), count, dtype=widest_float(total.device))
            if total.numel() != 1 or count.numel() != 1:
                raise DimensionError("batch_mean takes one total and one count; call it once for each mean")
            counted = _as_count, self._quotients.unguarded(count)
        elif func in COUNTED_LOSSES:
            total, counted = None, COUNTED_LOSSES[func](*args, **kwargs)
        elif quotient := self._quotients.match(func, args, kwargs):
            total, counted = quotient[0], (_as_count, quotient[1])
        else:
            return None
        if not counted or in_function_transform():
            return None
        counter, *operands = counted
        if (origin := self._provenance.of(operands[0])).some_rows:
            return None  # As in a loop over the samples, each of which has its own mean in any batch.
        if total is None:
            reduction = "none" if args[0].dtype in HALF_DTYPES else "sum"  # A 16-bit sum would overflow.
            legacy = dict.fromkeys(kwargs.keys() & {"size_average", "reduce"})
            total = func(*args, **kwargs | legacy | {"reduction": reduction})
        count = counter(*operands)
        self._provenance.record(counter, tuple(operands), {}, count)
        recipe, written_out = self._provenance.of(count).recipe, func is not batch_mean and func not in COUNTED_LOSSES
        site = Site(*self._stack_and_turn(), name_of(func), origin.batch_first, written_out)
        wide = total.to(torch.promote_types(total.dtype, torch.float32)).sum()
        mean = self._divide(site, wide, count, recipe if isinstance(recipe, Recipe) else None)
        mean = mean.to(total.dtype) if total.dtype in HALF_DTYPES else mean
        self._provenance.record(batch_mean, (total,), {}, mean)
        self._formulas.add_mean(mean, site.name)
        return mean

    def _divide(self, site: Site, total: Tensor, count: Tensor, recipe: Recipe | None) -> Tensor:
        samples, densities = self._samples(self._replica), self._batches[0].densities
        if self._lookup and densities is not None:
            density, value = self._lookup(site.name, recipe, densities).unbind()
            mean = SafeDivide.apply(total, torch.where(density.isnan(), count, density * samples), value)
        else:
            density = value = count.new_full((), torch.nan)
            mean = SafeDivide.apply(total, count, value)
        numbers = torch.stack([count, total.detach().to(count.dtype), density, value])
        self._seen[self._replica][site.name] = _Seen(site, mean.detach().clone(), numbers, recipe)
        return mean

    def _unstable_sources(self, new_state: Tensors) -> set[Hashable]:
        """Return the sources for which a replay, on each micro-batch and the update's first buffers, may differ."""
        provenance = self._provenance
        changed = [*provenance.written, *(provenance.regrouped if len(self._batches) > 1 else ())]
        replaced = (name for name, value in new_state.items() if not _is_copy_of(provenance.of(value).recipe, name))
        return set[Hashable](replaced).union(*map(sources_of, changed))

    def _samples(self, replica: int | None) -> int:
        return sum(batch.samples for batch in self._batches) if replica is None else self._batches[replica].samples

    def _stack_and_turn(self) -> tuple[str, int]:
        calls, prefix = [], ""
        frame: FrameType | None = sys._getframe()
        while frame and not (module := frame.f_globals.get("__name__", "")).startswith("treadle.engine.step"):
            if not module.startswith(("torch.", "treadle.")):
                calls.append((frame.f_code.co_qualname, _position(frame.f_code, frame.f_lasti)))
            elif frame.f_code.co_qualname == "CheckpointFunction.forward":
                prefix = IN_REENTRANT_CHECKPOINT
            frame = frame.f_back
        stack = f"{prefix}{zlib.crc32(repr((calls, self.stage, self._replica is None)).encode())}"
        self._calls[stack, self._replica] += 1
        return stack, self._calls[stack, self._replica]


class SafeDivide(torch.autograd.Function):
    """Divides by a constant, and gives 0 for 0. A `value` that is not NaN replaces the result, but not its gradient.

    It saves no tensor, so a checkpoint's recomputation can omit it.
    """

    @staticmethod
    def forward(ctx: Any, total: Tensor, divisor: Tensor, value: Tensor) -> Tensor:
        ctx.divisor = divisor.where(divisor != 0, torch.inf).to(total.dtype)
        return torch.where(value.isnan(), total / ctx.divisor, value.to(total.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient / ctx.divisor, None, None


@functools.lru_cache(1024)
def _position(code: CodeType, offset: int) -> object:
    """Return an instruction's lines and columns. Its offset may change once the interpreter specialises a call."""
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def _is_copy_of(recipe: Any, source: str) -> bool:
    while isinstance(recipe, Recipe) and name_of(recipe.function) == "clone":
        recipe = recipe.arguments[0][0]
    return isinstance(recipe, Recipe) and recipe.function is None and recipe.arguments == source


def _as_count(count: Tensor) -> Tensor:
    return count.detach().reshape(()).to(widest_float(count.device), copy=True)
