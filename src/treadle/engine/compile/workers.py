"""Ends the threads and processes that torch's compiler keeps for its next use."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def shut_down_after() -> Iterator[None]:
    """The compiler starts new ones if it is needed again."""
    before = set(threading.enumerate())
    try:
        yield
    except BaseException:
        if utils := sys.modules.get("torch._inductor.utils"):
            utils.clear_caches()  # They hold the jobs that are about to be cancelled.
        raise
    finally:
        if inductor := sys.modules.get("torch._inductor.async_compile"):  # Importing it would take seconds.
            inductor.shutdown_compile_workers()
            if (pool := inductor.AsyncCompile.pool).cache_info().currsize:
                pool().shutdown(cancel_futures=True)
                pool.cache_clear()
        started: set[Any] = set(threading.enumerate()) - before
        for thread in started:
            if thread.name == "tqdm_monitor":  # Even the compiler's hidden progress bars start it.
                thread.exit()
