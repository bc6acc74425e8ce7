"""The infeed: checks micro-batches and moves them to the device ahead of the step."""

import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engine.core import MicroBatch, collapse, expand, pytree, upload
from treadle.engine.data.samples import ARRAYS, BatchAxis
from treadle.engine.data.sharding import ShardFilter, own_share
from treadle.errors import DimensionError, InputError

_PEEKED = 32
OTHER_RANK = MicroBatch(None, None, 0)
"""A placeholder for a micro-batch that another process reads."""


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


class Transfer:
    """Turns what the user's iterable yields into a `MicroBatch` that the engine owns.

    With `overlap`, copies to a GPU run on a CUDA stream of their own, and only the infeed's thread waits for them.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        micro_batch: int,
        *,
        overlap: bool,
        limit: bool = True,
        axis: BatchAxis | None = None,
    ) -> None:
        self._device, self._dtype, self._micro_batch, self._limit = device, dtype, micro_batch, limit
        self._axis = axis or BatchAxis()
        self._on_cpu = device.type == "cpu"
        self._streams = (torch.cuda.current_stream(device), _get_copy_stream(device)) if overlap else None

    def __call__(self, batch: Any) -> MicroBatch:
        if isinstance(batch, (tuple, list)) and len(batch) == 2:
            inputs, target = self._copy_part(batch[0]), self._copy_part(batch[1])
        elif isinstance(batch, Mapping):
            inputs = target = self._copy_part(batch)
        else:
            found = f"{len(batch)} items" if isinstance(batch, (tuple, list)) else type(batch).__name__
            raise InputError(f"a micro-batch must be an (inputs, target) pair or a dict; found {found}")
        if self._streams:
            self._streams[1].record_event().synchronize()
        samples = self._axis.count(inputs, target, self._micro_batch, training=self._limit)
        if self._limit and samples > self._micro_batch:
            raise DimensionError(
                f"a micro-batch has {samples} samples, but micro_batch={self._micro_batch}; "
                "each item of the data is one replica's micro-batch"
            )
        return MicroBatch(inputs, target, samples)

    def _copy_part(self, part: Any) -> Any:
        """Copy the inputs or the target. Arrays and tuples skip `tree_map`, as it is slower than a small model."""
        if isinstance(part, ARRAYS):
            return self._copy(part)
        if type(part) is tuple:
            return tuple([None if item is None else self._copy_tree(item) for item in part])
        return self._copy_tree(dict(part) if isinstance(part, Mapping) else part)

    def _copy_tree(self, tree: Any) -> Any:
        if isinstance(tree, ARRAYS):
            return self._copy(tree)
        return collapse(pytree.tree_map_only(ARRAYS, self._copy, expand(tree)))

    def _copy(self, array: Any) -> Tensor:
        # Always a copy, because the source may refill its buffer while this micro-batch waits in the queue.
        owned = isinstance(array, np.ndarray)
        tensor = torch.from_numpy(array.copy()) if owned else array.detach() if array.requires_grad else array
        dtype = self._dtype if tensor.dtype.is_floating_point else tensor.dtype
        if tensor.dtype == dtype and (tensor.is_cpu if self._on_cpu else tensor.device == self._device):
            return tensor if owned else tensor.clone()
        if self._on_cpu or not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor.to(self._device, dtype, copy=True)
        if not self._streams:  # A copy from the source's pinned buffer must end before that is refilled.
            is_pinned = not owned and tensor.is_pinned()
            return tensor.to(self._device, dtype) if is_pinned else upload(tensor.to(dtype), self._device)
        compute_stream, copy_stream = self._streams
        with torch.cuda.device(self._device), torch.cuda.stream(copy_stream):  # The current GPU is per thread.
            copied = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
            copied = copied.to(self._device, non_blocking=True)
        copied.record_stream(compute_stream)  # Don't reuse its memory before the step's kernels have read it.
        return copied


@functools.cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one copy stream. It is shared because each new stream would get its own memory pool."""
    return torch.cuda.Stream(device)


def length_of(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader over an IterableDataset has a `__len__` that may raise.
        return None


class Infeed:
    """Iterates over micro-batches in order, reading up to `depth` ahead on a thread of its own.

    An error in the source is raised where its micro-batch would have come. Leaving the `with` block
    ends the thread but keeps what it has read, so the infeed can be entered again without a gap. The micro-batches that
    `reads` rejects are yielded as `OTHER_RANK`.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        transfer: Callable[[Any], MicroBatch],
        depth: int,
        reads: ShardFilter | None = None,
    ) -> None:
        self.source = iter(own_share(batches, reads))
        self._batches: Iterator[MicroBatch] = map(transfer, self.source)
        if reads is not None:
            needed = map(reads, itertools.count())
            self._batches = map(lambda read, batch: transfer(batch) if read else OTHER_RANK, needed, self.source)
        self.in_memory = type(batches) in (list, tuple, SyntheticData)
        """Whether reading the data runs no user code."""
        self._transfer = transfer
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

    def read_further_ahead(self, depth: int) -> None:
        """Keep at least `depth` micro-batches ready, if there is a prefetch thread."""
        self._depth = self._depth and max(self._depth, depth)

    def wait_until_full(self) -> Iterator[MicroBatch]:
        """Wait until the prefetch thread is idle, and return some of the next micro-batches without consuming them."""
        wait(self._queue, timeout=10)  # Time out, in case the data source is itself waiting for the loop.
        return self._peek_further()

    def _peek_further(self) -> Iterator[MicroBatch]:
        read = (future.result() for future in self._queue if future.done() and not future.exception())
        yield from filter(None, [self._next, *read])
        if self.in_memory and isinstance(self.source, (type(iter([])), type(iter(())))):
            with suppress(Exception):  # A bad micro-batch raises when its turn comes.
                yield from map(self._transfer, itertools.islice(copy.copy(self.source), _PEEKED))

    def _take(self) -> MicroBatch | None:
        if not self._depth:
            return next(self._batches, None)
        while len(self._queue) <= self._depth:
            self._queue.append(self._reader.submit(next, self._batches, None))
        return self._queue.popleft().result()
