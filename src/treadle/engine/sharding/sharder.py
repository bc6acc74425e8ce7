"""Splits a program's weights for the updates of an execution, steps the optimizer on the parts, and joins them."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from treadle.engine.compile import Compiler
from treadle.engine.core import KeyedRNG, Program, Tensors, copy_into, has_grad_hooks
from treadle.engine.distributed import GradientExchange, Shards, TensorSpec
from treadle.engine.optim import Optimizer, Updater
from treadle.engine.sharding.paging import Pager
from treadle.engine.step import disable_dispatch_modes
from treadle.errors import UnsupportedError

_RELEASED_BY = "_treadle_sharder"


def restore_released(weights: Tensors) -> None:
    """Make whole any weights that an error has left in parts with another `Sharder`. All processes must call it."""
    for weight in weights.values():
        if sharder := vars(weight).get(_RELEASED_BY):
            sharder.restore()


class Sharder:
    """The weights are whole between executions, so no caller ever sees a part of one.

    With `pages_weights`, they are whole only on the device that they came on, which is usually the host. From `release`
    to `restore`, each process keeps only its part of them, and a `Pager` gathers them for the passes.
    """

    def __init__(self, program: Program, shards: Shards, compiler: Compiler, *, pages_weights: bool) -> None:
        self.shards, self.pages_weights = shards, pages_weights
        self._program, self._compiler = program, compiler
        self._paged: Tensors = {}
        self._homes: dict[str, _Home] = {}
        self._stale = weakref.WeakKeyDictionary[UntypedStorage, str]()
        self._parts: Tensors = {}
        self._pager: Pager | None = None

    def place(self, dtype: torch.dtype) -> None:
        """Like `Program.place`, but the paged weights stay where they are, since the device may not hold them all."""
        program, device = self._program, self.shards.device
        if not (self.pages_weights and program.weights()):  # PopART's program has none until it is placed.
            program.place(device, dtype)
            return
        program.place(next(iter(program.weights().values())).device, dtype)
        waiting = [(weight, weight.data) for weight in self._to_page().values()]
        for weight, _ in waiting:
            weight.data = weight.new_empty([0] * weight.ndim)
        program.place(device, dtype)
        for weight, data in waiting:
            weight.data = data

    def check(self, optimizer: Optimizer) -> None:
        optimizer.check_shardable()
        trained: dict[int, str] = {}
        for name, weight in self._program.weights().items():
            if has_grad_hooks(weight):
                raise UnsupportedError(f"{name} has a hook, which needs its whole gradient; use shard='none'")
            is_split = weight.requires_grad and self.shards.axis(weight.shape) is not None
            if is_split and (other := trained.setdefault(weight.data_ptr(), name)) != name:
                raise UnsupportedError(
                    f"{other} and {name} are two parameters in the same memory; make them one, or use shard='none'"
                )

    def release(self) -> None:
        """Keep only this process's part of each paged weight. Outside a pass, the weight then reads as NaN."""
        if not self.pages_weights or self._pager:
            return
        self._pager = self._make_pager()
        for name, weight in self._paged.items():
            self._parts[name], self._homes[name] = self.shards.local(weight, copy=True), _Home(weight)
            self._stale[weight.untyped_storage()], vars(weight)[_RELEASED_BY] = name, self
            weight.data = weight.new_full((), torch.nan).expand(weight.shape)
        for (
            weight
        ) in self._program.weights().values():  # Those that stay whole may be in one flat buffer with the rest.
            self._stale.pop(weight.untyped_storage(), None)

    def restore(self) -> None:
        """Make the weights whole, and any optimizer state that a front end keeps whole. All processes must call it."""
        self.shards.write_back()
        for names in self._pager.buckets if self._pager else ():
            for name in names:
                self._homes.pop(name).move_in(self._paged[name])
                self._stale.pop(self._paged[name].untyped_storage(), None)
                del vars(self._paged[name])[_RELEASED_BY]
            self.shards.all_gather({n: self._parts.pop(n) for n in names}, {n: self._paged[n] for n in names})
        self._pager = None

    def exchange(self) -> GradientExchange:
        return GradientExchange(self.shards.group, self.shards, self._gather)

    def training(self, exchange: GradientExchange) -> AbstractContextManager[None]:
        return self._pager.active(exchange.request) if self._pager else nullcontext()

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Run an inference pass. Weights that are on the host are copied to the device as it needs them."""
        if not self.has_weights_elsewhere():
            yield
            return
        pager = self._make_pager()
        whole = {name: weight.data for name, weight in self._paged.items()}
        with pager.active(lambda bucket: copy_into(pager.pages(bucket), {n: whole[n] for n in pager.buckets[bucket]})):
            yield

    def has_weights_elsewhere(self) -> bool:
        return any(weight.device.type != self.shards.device.type for weight in self._program.weights().values())

    def apply(
        self,
        updater: Updater,
        trained: Sequence[str],
        gradients: Tensors,
        unscale: float,
        rounding: Callable[[str], KeyedRNG | None],
    ) -> bool:
        """`Updater.apply`, for this process's part of each weight and summed gradient."""
        shards, weights = self.shards, self._program.weights()
        for name in (name for name, gradient in gradients.items() if gradient.is_sparse):
            raise UnsupportedError(f"{name} has a sparse gradient, which cannot be sharded; use shard='none'")
        whole = {name: weights[name] for name in trained if name not in self._parts}
        parts = {
            name: shards.local(whole[name], copy=False) if name in whole else self._parts[name] for name in trained
        }

        def wrapped(local: Tensors) -> Tensors:
            return {name: shards.wrap(part, weights[name].shape) for name, part in local.items()}

        def step(parts: Tensors, gradients: Tensors, unscale: float) -> None:
            with shards.mixing(), _paused(self._compiler):
                updater.optimizer.step_shards(weights, wrapped(parts), wrapped(gradients), unscale, shards)

        def part_rounding(name: str) -> Any:
            rng = rounding(name)
            return rng and _PartOfDraw(rng, weights[name].shape, shards)

        with disable_dispatch_modes():
            if stepped := updater.apply(parts, gradients, unscale, part_rounding, shards.group, step):
                shards.all_gather(parts, whole)
        return stepped

    def _to_page(self) -> Tensors:
        """Return the weights that are split, except any that share their memory, which paging would separate."""
        weights = self._program.weights()
        sharing = Counter(weight.data_ptr() for weight in weights.values())
        floats = {name: x for name, x in weights.items() if x.is_floating_point() and sharing[x.data_ptr()] == 1}
        return {name: weight for name, weight in floats.items() if self.shards.axis(weight.shape) is not None}

    def _make_pager(self) -> Pager:
        self._paged = self._to_page()
        specs = {name: TensorSpec.of(weight) for name, weight in self._paged.items()}
        return Pager(self._paged, specs, self.shards.device, self._stale)

    def _gather(self, bucket: int) -> None:
        assert self._pager
        self.shards.all_gather(self._parts, self._pager.pages(bucket))


@contextmanager
def _paused(compiler: Compiler) -> Iterator[None]:
    enabled, compiler.enabled = compiler.enabled, False
    try:
        yield
    finally:
        compiler.enabled = enabled


class _Home:
    """A released weight's memory. If a view, as in an earlier `state_dict`, keeps it, the weight returns to it."""

    def __init__(self, weight: Tensor) -> None:
        self._storage, self._dense_strides = weakref.ref(weight.untyped_storage()), TensorSpec.of(weight).strides
        self._view = weight.storage_offset(), weight.shape, weight.stride()

    def move_in(self, weight: Tensor) -> None:
        if (storage := self._storage()) is None:
            weight.data = weight.new_empty_strided(weight.shape, self._dense_strides)
        else:
            weight.data = weight.new_empty(0).set_(storage, *self._view)


class _PartOfDraw:
    """Draws a whole weight's random numbers and returns this process's, so that rounding ignores the layout."""

    def __init__(self, rng: KeyedRNG, shape: torch.Size, shards: Shards) -> None:
        self._rng, self._shape, self._shards = rng, shape, shards

    def uniform(self, _: torch.Size, device: torch.device) -> Tensor:
        return self._shards.part(self._rng.uniform(self._shape, device))
