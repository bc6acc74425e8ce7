"""The infeed: checks micro-batches and moves them to the device ahead of the step."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from treadle.engine.shares import Reads, own_share
from treadle.errors import DimensionError, InputError


class MicroBatch(NamedTuple):
    inputs: Any
    target: Any
    samples: int


FOREIGN = MicroBatch(None, None, 0)
"""Holds the place of a micro-batch that is for another process."""


@dataclass(frozen=True)
class SyntheticData:
    """One `(inputs, target)` micro-batch, `count` times, to measure a model without its data pipeline.

    With `on="host"` every repeat passes through the infeed, so the cost of transfers is measured too.
    With `on="device"` the micro-batch is transferred once.
    """

    batch: tuple[Any, Any]
    count: int
    on: str = "host"

    def __post_init__(self) -> None:
        if self.on not in ("host", "device"):
            raise InputError(f"on={self.on!r} is not supported; use 'host' or 'device'")

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return itertools.repeat(self.batch, self.count)

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class Transfer:
    """Turns what the user's iterable yields into a `MicroBatch` that the engine owns."""

    device: torch.device
    dtype: torch.dtype
    max_samples: int | None

    def __call__(self, batch: Any) -> MicroBatch:
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            found = f"{len(batch)} items" if isinstance(batch, (tuple, list)) else type(batch).__name__
            raise InputError(f"a micro-batch must be an (inputs, target) pair; found {found}")
        parts = tuple(dict(part) if isinstance(part, Mapping) else part for part in batch)
        inputs, target = pytree.tree_map_only((Tensor, np.ndarray), self._copy, parts)
        samples = count_samples(inputs)
        if self.max_samples is not None and samples > self.max_samples:
            raise DimensionError(
                f"a micro-batch has {samples} samples, but micro_batch={self.max_samples}; "
                "each item of the data is one replica's micro-batch"
            )
        return MicroBatch(inputs, target, samples)

    def _copy(self, array: Any) -> Tensor:
        # Always a copy, because the source may refill its buffer while this micro-batch waits in the queue.
        if isinstance(array, Tensor):
            tensor, owned = array.detach(), False
        else:
            tensor, owned = torch.from_numpy(array.copy()), True
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self.device, dtype, copy=not owned)


def count_samples(inputs: Any) -> int:
    """Return the length of the first input's first axis."""
    for leaf in pytree.tree_leaves(inputs):
        if isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim:
            if not len(leaf):
                raise DimensionError("the inputs have no samples")
            return len(leaf)
    raise InputError("the inputs hold no tensor or array with an axis of samples")


def length_of(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader over a stream has `__len__`, but no length.
        return None


class Infeed:
    """Iterates over micro-batches in order, reading up to `depth` ahead on a thread of its own.

    An error in the source is raised where its micro-batch would have come. Leaving the `with` block
    ends the thread but keeps what it has read, so the infeed can be entered again without a gap. The micro-batches that
    `reads` declines come as `FOREIGN`.
    """

    def __init__(
        self, batches: Iterable[Any], transfer: Callable[[Any], MicroBatch], depth: int, reads: Reads | None = None
    ) -> None:
        self.source = iter(own_share(batches, reads))
        self._batches: Iterator[MicroBatch] = map(transfer, self.source)
        if reads is not None:
            self._batches = map(
                lambda n, batch: transfer(batch) if reads(n) else FOREIGN, itertools.count(), self.source
            )
        self._depth = depth
        self._queue: deque[Future[MicroBatch | None]] = deque()
        self._next: MicroBatch | None = None
        if isinstance(batches, SyntheticData) and batches.on == "device":
            self._batches, self._depth = itertools.repeat(transfer(batches.batch), batches.count), 0

    def __enter__(self) -> "Infeed":
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="treadle-infeed")
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._queue = deque(read for read in self._queue if not read.cancelled())

    def __iter__(self) -> "Infeed":
        return self

    def __next__(self) -> MicroBatch:
        batch, self._next = self._next or self._take(), None
        if batch is None:
            raise StopIteration
        return batch

    def has_next(self) -> bool:
        self._next = self._next or self._take()
        return self._next is not None

    def peek(self) -> MicroBatch:
        self._next = next(self)
        return self._next

    def wait_until_full(self) -> None:
        """Return when the thread is idle, or when its source seems to be waiting for the caller."""
        wait(self._queue, timeout=10)

    def _take(self) -> MicroBatch | None:
        if not self._depth:
            return self._read()
        while len(self._queue) <= self._depth:
            self._queue.append(self._reader.submit(self._read))
        return self._queue.popleft().result()

    def _read(self) -> MicroBatch | None:
        return next(self._batches, None)
