"""The thread pool that decodes and resizes images."""

import ctypes
import os
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


class DecodePool(ThreadPoolExecutor):
    """A pool with one thread per core by default. Threads start on first use, and stop at the end of the `with`."""

    def __init__(self, count: int | None = None) -> None:
        self._count = count or os.cpu_count() or 1
        super().__init__(self._count, "treadle-decode", _disable_openmp)

    def for_each(self, function: Callable[[int], None], count: int) -> None:
        """Call `function(i)` for each i in `range(count)`. If several calls fail, raise the error of the lowest i.

        The threads share one queue, because a `Future` per image adds much overhead when the images are cached.
        """
        pending, errors = deque(range(count)), dict[int, Exception]()

        def drain() -> None:
            while not errors:
                try:
                    index = pending.popleft()
                except IndexError:
                    return
                try:
                    function(index)
                except Exception as error:
                    errors[index] = error

        for future in [self.submit(drain) for _ in range(min(self._count, count))]:
            future.result()
        if errors:
            raise errors[min(errors)]


def _disable_openmp() -> None:
    """Make torch single-threaded on this thread, so that it starts no OpenMP threads to compete with training.

    `torch.set_num_threads` would also affect every thread that starts later. `omp_set_num_threads` is per thread.
    """
    if (torch := sys.modules.get("torch")) is None:  # An ONNX file is run without it.
        return
    torch.get_num_threads()  # A thread's first torch call resets its thread count, so trigger that first.
    with suppress(OSError, AttributeError):  # Raised if this build of torch has no OpenMP.
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
