"""Makes `Trainer` yield an `Execution` (a group of updates) about every second. Timing affects no weight or log."""

import itertools
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

SECONDS = 1.0
"""A trade-off: each yield costs time and a GPU sync, but progress and NaN losses are seen only at a yield."""
_SINGLE_UPDATE_EXECUTIONS = 3
"""Yield after each of the first updates, so that no losses go unlogged if Ctrl-C aborts one while it compiles."""
_Item = TypeVar("_Item")


def timed(executions: Generator[_Item, None, None], end: Callable[[], None]) -> Generator[_Item, None, None]:
    """Yield from `executions`, and call `end` whenever one has run for `SECONDS`."""
    with closing(executions):
        for count in itertools.count():
            if count < _SINGLE_UPDATE_EXECUTIONS:
                end()
            timer = threading.Timer(SECONDS, end)
            timer.start()
            try:
                execution = next(executions, None)
            finally:
                timer.cancel()
                timer.join()
            if execution is None:
                return
            yield execution
