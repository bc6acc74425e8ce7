"""The threads that decode and resize images."""

import ctypes
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch


class Decoders(ThreadPoolExecutor):
    """By default one for each core. They start with the first work, and end with the `with` block."""

    def __init__(self, count: int | None = None) -> None:
        self._count = count or os.cpu_count() or 1
        super().__init__(self._count, "treadle-decode", _work_alone)

    def each(self, work: Callable[[int], None], count: int) -> None:
        """Call `work` with every number below `count`. If some fail, raise the error of the lowest.

        The threads take numbers from one queue, since a future for each costs a good part of what a cached image does.
        """
        waiting, errors = deque(range(count)), dict[int, Exception]()

        def drain() -> None:
            while not errors:
                try:
                    number = waiting.popleft()
                except IndexError:
                    return
                try:
                    work(number)
                except Exception as error:
                    errors[number] = error

        for thread in [self.submit(drain) for _ in range(min(self._count, count))]:
            thread.result()
        if errors:
            raise errors[min(errors)]


def _work_alone() -> None:
    """Keep torch from giving this thread an OpenMP team, which would compete with the step's.

    `torch.set_num_threads` would also apply to every thread that starts later. OpenMP's own setting is for one thread.
    """
    torch.get_num_threads()  # A thread's first call sets its count, and would undo ours.
    with suppress(OSError, AttributeError):  # A build of torch without OpenMP has no teams.
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
