"""Ends each of the trainer's executions after about a second. Neither the weights nor the logs depend on when."""

import itertools
import threading
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from treadle.engine.trainer import Execution, Trainer

SECONDS = 1.0
"""Ending an execution costs time and synchronises with the GPU, but progress and NaNs show only between executions."""
_SINGLE_UPDATE_EXECUTIONS = 3
"""The first updates may compile, and Ctrl-C aborts that. Each runs alone, so no earlier update's outfeed is lost."""


def executions(trainer: Trainer, batches: Iterable[Any]) -> Generator[Execution, None, None]:
    """Like `trainer.executions`, but each also ends with the first update that finishes after `SECONDS`."""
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
