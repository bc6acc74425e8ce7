"""Reads `fit`'s data epoch by epoch, and keeps the place in it, so that a resume gets the same batches.

The infeed reads ahead, so when a checkpoint is written, the source is already past the last batch that was trained on.
A cursor therefore marks the generators' states before each batch that it loads. A resume returns to the mark of the
last trained batch, reads from there as far ahead as before, and checks that all those batches are the same again.
"""

import copy
import itertools
import threading
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.engine.data import ShardFilter
from treadle.engine.distributed import world_group
from treadle.engine.fitting.generators import Generators, States, pack, unpack
from treadle.engine.fitting.readers import Reader, advanced, resumable_reader

_END = object()
_DIGESTED_VALUES = 4096


class Cursor:
    """Counts the batches of each epoch, which is all that a run without checkpoints needs."""

    def __init__(self, batches: Any, reader: Reader) -> None:
        self._batches, self._reader = batches, reader
        self.loaded = 0
        """The batches that have been read in this epoch, including those of other processes."""
        self._used = 0
        self._epoch: Generator[Any, None, None] | None = None

    @property
    def consumed(self) -> int:
        return min(self._used, self.loaded)

    def consume(self, count: int) -> int:
        """Note that up to `count` more batches have been used, and return how many there were."""
        before, self._used = self.consumed, self._used + count
        return self.consumed - before

    def open(self, epoch: int) -> Iterable[Any]:
        """Start an epoch, and return its batches. Unless they are a list, they are already sharded."""
        self._begin(epoch)
        if type(self._batches) in (list, tuple):
            self.loaded = len(self._batches)
            return self._batches
        self._epoch = self._read(self._reader.open())
        return self._epoch

    def close(self) -> None:
        """End a loader's workers now. Left to the garbage collector, each would first time out."""
        self._close_epoch()
        self._reader = Reader((), None)

    def state(self) -> dict[str, Any]:
        """Return the place after the consumed batches. This class keeps it for a list only."""
        return {"consumed": self.consumed, "digest": _digest(self._batches[self.consumed - 1 : self.consumed])}

    def restore(self, saved: Mapping[str, Any]) -> tuple[Iterable[Any], bool]:
        """Return the rest of the epoch, and whether the data has come out the same as before."""
        self._used, self.loaded = saved["consumed"], len(self._batches)
        return self._batches[self._used :], self.state() == saved

    def _close_epoch(self) -> None:
        with suppress(ValueError):  # After a second Ctrl-C, the infeed's thread may still be running the generator.
            if self._epoch:
                self._epoch.close()

    def _begin(self, epoch: int) -> None:
        self._close_epoch()
        self.loaded = self._used = 0
        parts = [getattr(self._batches, name, None) for name in ("sampler", "batch_sampler", "dataset")]
        parts += [self._batches, getattr(parts[1], "sampler", None)]
        for part in {id(part): part for part in parts}.values():
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)

    def _read(self, source: Iterator[Any]) -> Generator[Any, None, None]:
        for batch in source:
            self.loaded += 1
            yield batch


class _Mark(NamedTuple):
    """The state before a batch was loaded, and the digests of that batch and of any others of its micro-step."""

    batch: int
    generators: States
    position: Any
    digests: list[int]


class _MarkingCursor(Cursor):
    """`stride` is the number of batches from one mark to the next. All processes must mark the same ones."""

    def __init__(self, batches: Any, reader: Reader, stride: int) -> None:
        super().__init__(batches, reader)
        self._stride = stride
        self._lock = threading.Lock()  # Held while the infeed's thread loads a batch.
        self._generators = Generators(batches)
        self._starts: list[tuple[int, Tensor]] = []
        """The generators' states at the start of each epoch that a resume must replay, and last, of this one."""
        self._keeps_start = False
        self._marks = deque[_Mark]()
        self._before_failure: States | None = None
        self._ended = False

    def open(self, epoch: int) -> Iterable[Any]:
        first, start = not self._starts, (epoch, pack(Generators(self._batches).states()))
        self._starts = [*(self._starts if self._keeps_start else self._starts[:-1]), start]
        self._keeps_start = self._reader.needs_replay(first)
        return super().open(epoch)

    def state(self) -> dict[str, Any]:
        with self._lock:
            # If a load has failed, a resume tries it again, so leave out its draws.
            generators = self._before_failure or Generators(self._batches).states()
            state: dict[str, Any] = {"generators": pack(generators), "starts": self._starts}
            self._drop_old_marks()
            if self._marks:
                index, generators, position, _ = self._marks[0]
                state["mark"] = index, pack(generators), self._reader.encode(position), self._digests()
            counts = {"consumed": self.consumed, "loaded": self.loaded}
            return state | counts | {"ended": self._ended, "keeps_start": self._keeps_start}

    def restore(self, saved: Mapping[str, Any]) -> tuple[Iterable[Any], bool]:
        rest: Iterable[Any] = ()
        same = True
        if "mark" in saved:
            self._starts, self._keeps_start = list(saved["starts"]), saved["keeps_start"]
            for start in self._starts[:-1]:
                self._return_to(*start)
                self._reader.replay(saved["mark"][2])
            rest, same = self._reopen(saved, seek=True)
            if self._reader.can_reread and world_group().any(not same):
                rest, same = self._reopen(saved, seek=False)
        Generators(self._batches).restore(unpack(saved["generators"]))
        return rest, same

    def _return_to(self, epoch: int, generators: Tensor) -> None:
        Generators(self._batches).restore(unpack(generators))
        self._begin(epoch)

    def _reopen(self, saved: Mapping[str, Any], *, seek: bool) -> tuple[Iterable[Any], bool]:
        index, generators, position, digests = saved["mark"]
        self._return_to(*self._starts[-1])
        source = self._reader.seek(index, position) if seek else advanced(self._reader.open(), index)
        self._generators = Generators(self._batches)
        self._generators.restore(unpack(generators))
        self.loaded, self._used = index, saved["consumed"]
        batches = self._epoch = self._read(source)
        advanced(batches, self._used - index)
        # Asking for one more than were loaded finds the end, where a sampler may draw again.
        ahead = copies(batches, saved["loaded"] - self._used + saved["ended"])
        return itertools.chain(ahead, batches), self._digests() == digests

    def _digests(self) -> list[int]:
        return [digest for mark in self._marks for digest in mark.digests]

    def _drop_old_marks(self) -> None:
        while len(self._marks) > 1 and self._marks[1].batch < self.consumed:
            self._marks.popleft()

    def _begin(self, epoch: int) -> None:
        super()._begin(epoch)
        self._generators = Generators(self._batches)  # `set_epoch` may have made new ones.
        self._marks.clear()
        self._ended, self._before_failure = False, None

    def _read(self, source: Iterator[Any]) -> Generator[Any, None, None]:
        marks = self._marks
        while True:
            with self._lock:
                before = self._before_failure = self._generators.states()
                is_marked = self.loaded % self._stride == 0 or not marks
                position = self._reader.position() if is_marked else None
                batch = next(source, _END)
                self._before_failure, self._ended = None, batch is _END
                if self._ended:
                    return
                if not marks and len(self._starts) == 1:
                    self._generators = Generators(self._batches)  # A dataset may make its generator on first use.
                if is_marked:
                    marks.append(_Mark(self.loaded, before, position, []))
                marks[-1].digests.append(_digest(batch))
                self.loaded += 1
                self._drop_old_marks()
            yield batch


class _Sharded:
    """Batches from a cursor, which has already replaced those of other processes with None."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def own_share(self, reads: ShardFilter) -> Iterable[Any]:
        return self._batches


def for_infeed(batches: Iterable[Any]) -> Iterable[Any]:
    return batches if type(batches) in (list, tuple) else _Sharded(batches)


def cursor_for(batches: Any, reads: ShardFilter | None, replicas: int, *, resumable: bool) -> Cursor:
    if resumable and type(batches) not in (list, tuple):
        return _MarkingCursor(batches, resumable_reader(batches, reads, replicas), replicas if reads else 1)
    return Cursor(batches, Reader(batches, reads))


def copies(batches: Iterator[Any], count: int) -> list[Any]:
    """Take `count` batches to use later. They are copied, because a source may refill one buffer."""
    return [_copy(batch) for batch in itertools.islice(batches, count)]


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    return {key: _copy(item) for key, item in value.items()} if type(value) is dict else copy.deepcopy(value)


def _digest(value: Any, digest: int = 0) -> int:
    """Return a checksum of a batch's shapes and of an evenly spaced sample of each array's values."""
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            digest = _digest(item, digest)
    elif isinstance(value, (int, float, str)):
        digest = zlib.crc32(ascii(value).encode(), digest)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        sample = value.reshape(-1)[:: value.size // _DIGESTED_VALUES | 1]
        digest = zlib.crc32(sample.tobytes(), _digest(value.shape, digest))
    elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        values = value.detach().reshape(-1)[:: value.numel() // _DIGESTED_VALUES | 1].cpu()
        values = values.double() if values.is_floating_point() else values  # NumPy has no bfloat16.
        digest = zlib.crc32(values.numpy(force=True).tobytes(), _digest(value.shape, digest))
    elif hasattr(value, "__dataclass_fields__"):
        digest = _digest([getattr(value, name) for name in value.__dataclass_fields__], digest)
    return digest
