"""When a run's executions end. Neither the weights nor the logged means depend on it."""

import itertools
import threading
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from treadle.engine.trainer import Execution, Trainer

SECONDS = 1.0
"""Each execution has a cost, and makes the host wait for a GPU. But progress and NaNs show only between them."""
_SINGLE = 3
"""Compiling falls in a run's first updates. Ctrl-C abandons it, and the outfeed of its execution would go too."""


def executions(trainer: Trainer, batches: Iterable[Any]) -> Generator[Execution, None, None]:
    """Like `trainer.executions`, but each also ends with the first update that finishes after `SECONDS`."""
    with closing(trainer.executions(batches)) as source:
        for count in itertools.count():
            if count < _SINGLE:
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
