"""Makes `Trainer` yield an `Execution` (a group of updates) about every second. Timing affects no weight or log."""

import itertools
import threading
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from treadle.engine.trainer import Execution, Trainer

SECONDS = 1.0
"""A trade-off: each yield costs time and a GPU sync, but progress and NaN losses are seen only at a yield."""
_SINGLE_UPDATE_EXECUTIONS = 3
"""Yield after each of the first updates, so that no losses go unlogged if Ctrl-C aborts one while it compiles."""


def executions(trainer: Trainer, batches: Iterable[Any]) -> Generator[Execution, None, None]:
    """Like `trainer.executions`, but also end each execution at the first update that finishes after `SECONDS`."""
    with closing(trainer.executions(batches)) as source:
        for count in itertools.count():
            if count < _SINGLE_UPDATE_EXECUTIONS:
                trainer.end_execution()
            timer = threading.Timer(SECONDS, trainer.end_execution)
            timer.start()
            try:
                execution = next(source, None)
            finally:
                timer.cancel()
                timer.join()
            if execution is None:
                return
            yield execution
