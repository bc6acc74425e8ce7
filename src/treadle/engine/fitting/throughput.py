"""The training rate that a run reports."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Throughput:
    """Samples per second of wall-clock time, including data loading and excluding validation.

    The final rate leaves out the first epoch, because that epoch compiles and fills caches. During the first epoch,
    the rate is measured from the end of the trainer's first `Execution`, or of the one that compiled.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._paused = 0.0
        self._samples = 0
        self._warm = False
        self._compiled: bool | None = None
        self._latest = (self._now(), 0)
        self._starts = [self._latest]

    def add(self, samples: int, *, ends_epoch: bool, compiled: bool = False) -> None:
        self._samples += samples
        self._latest = (self._now(), self._samples)
        if not self._warm and (ends_epoch or compiled != self._compiled):
            self._starts.append(self._latest)
            self._warm, self._compiled = ends_epoch, compiled

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = self._clock()
        yield
        self._paused += self._clock() - start

    @property
    def samples_per_second(self) -> float | None:
        now, samples = self._latest
        rates = [(samples - before) / (now - then) for then, before in self._starts if samples > before]
        return rates[-1] if rates else None

    def _now(self) -> float:
        return self._clock() - self._paused
