"""The epoch loop: trains, and logs, validates and checkpoints between executions (groups of updates)."""

import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from treadle.engine.core import Tensors
from treadle.engine.distributed import world_group
from treadle.engine.fitting import execution_timer
from treadle.engine.fitting.ema import WeightEMA
from treadle.engine.fitting.state import LoopState
from treadle.engine.fitting.throughput import Throughput
from treadle.engine.plan import Plan
from treadle.engine.reporting import Logger, MetricsFile, Record

log = logging.getLogger("treadle")


class Trainable(Protocol):
    """The public members of `Trainer` that this package uses. It cannot import the class, which imports it."""

    @property
    def updates(self) -> int: ...
    @property
    def compiled(self) -> bool: ...
    @property
    def loss_scale(self) -> float: ...
    @property
    def grad_norm(self) -> float: ...
    def end_execution(self) -> None: ...
    def save(self, path: str | os.PathLike[str], *, extra: Any = None) -> None: ...
    def load(self, path: str | os.PathLike[str]) -> Any: ...


class Chunk(NamedTuple):
    """An execution's results. It has no samples if it only reports that an epoch's data has run out."""

    samples: int
    values: Mapping[str, Sequence[float]]
    """The loss and the metrics of each micro-batch."""
    ends_epoch: bool


class Diverged(FloatingPointError):
    """The loss or the weights became NaN or infinite."""


_Trainer = TypeVar("_Trainer", bound=Trainable)
_State = TypeVar("_State", bound=LoopState)


class BaseEpochLoop(ABC, Generic[_Trainer, _State]):
    """A subclass supplies the data, the scores and the files. Every process runs the loop, and decides the same.

    Args:
        tensors: Returns the model's live tensors, which are averaged and must stay finite.
        decay: The decay of weight averaging, or 0. Averaging needs executions of one update.
    """

    def __init__(
        self,
        trainer: _Trainer,
        state: _State,
        plan: Plan,
        tensors: Callable[[], Tensors],
        decay: float,
        patience: int | None,
    ) -> None:
        self.trainer, self.state = trainer, state
        self.ema = WeightEMA(tensors, decay)
        self.throughput = Throughput()
        self.metrics_file: MetricsFile | None = None
        self.loggers: list[Logger] = []
        """Only rank 0 has any."""
        self.stopping = False
        self._tensors, self._patience = tensors, patience or math.inf
        self._per_update = plan.accumulation * plan.replicas
        self._first_update = 0
        self._world = world_group()
        self._on_rank_zero = self._world.from_rank_zero

    @property
    def finished(self) -> bool:
        return self._all_epochs_done() or self.state.stale >= self._patience

    def stop(self) -> None:
        """Make the loop save a checkpoint and return after this update. Safe to call from a signal handler."""
        self.stopping = True
        self.trainer.end_execution()

    def _train(self) -> None:
        """Train until finished or stopped."""
        trainer, state, self.throughput = self.trainer, self.state, Throughput()
        start = time.perf_counter() - state.seconds
        with closing(execution_timer.timed(self._chunks(), trainer.end_execution)) as chunks:
            for samples, values, ends_epoch in chunks:
                before, state.seconds = state.seconds, time.perf_counter() - start
                if trainer.compiled and state.compile_seconds is None:
                    state.compile_seconds = state.seconds - before
                self.throughput.add(samples, ends_epoch=ends_epoch, compiled=trainer.compiled)
                if samples:
                    self._accumulate(values)
                    self.ema.update(trainer.updates - self._first_update)
                    self._after_execution(sum(values["loss"]) / len(values["loss"]))
                if self._log_due(ends_epoch):
                    self._end_log_period(ends_epoch)
                stopping = self._world.any(self.stopping)
                if self._checkpoint_due(ends_epoch) or stopping:
                    self._save_checkpoint()
                if self.finished and not self._all_epochs_done():
                    log.info("stopping early, after %d validations without improvement", state.stale)
                if stopping or self.finished:
                    return

    def _accumulate(self, values: Mapping[str, Sequence[float]]) -> None:
        # Sum one update at a time, so that rounding does not depend on how updates are grouped into executions.
        starts = range(0, len(values["loss"]), self._per_update)
        for update, start in enumerate(starts, self.trainer.updates - len(starts) + 1):
            rows = {name: row[start : start + self._per_update] for name, row in values.items()}
            if math.isfinite(loss := sum(rows["loss"])):
                self._add_update(rows)
            else:
                self._on_bad_loss(f"the loss became {'NaN' if math.isnan(loss) else 'infinite'} at update {update}")

    def _add_update(self, values: Mapping[str, Sequence[float]]) -> None:
        self.state.add(values, self._per_update)

    def _on_bad_loss(self, message: str) -> None:
        raise Diverged(message)

    def _end_log_period(self, ends_epoch: bool) -> None:
        state, record = self.state, self._training_record()
        state.reset()
        state.latest = record
        if ends_epoch and self._scores_epochs():
            with self.throughput.paused(), self.ema.applied():
                self._score_epoch(record)
                if state.best is record:
                    self._keep_best()
        self._write_log(record)
        self._after_log(record)

    def _write_log(self, record: Record) -> None:
        def write(file: MetricsFile) -> int:
            size = file.append(record)
            for logger in self.loggers:
                logger.on_log(record)
            return size

        if file := self.metrics_file:
            self.state.size = self._on_rank_zero(lambda: write(file))

    def _save_checkpoint(self) -> None:
        self._check_weights()
        self._write_checkpoint()

    def _check_weights(self) -> None:
        """Raise if a weight is not finite. The loss can't show this, because it is computed before the update."""
        finite = [tensor.isfinite().all().cpu() for tensor in self._tensors().values()]
        if finite and not torch.stack(finite).all():
            raise Diverged(f"the weights became NaN or infinite at update {self.trainer.updates}")

    @abstractmethod
    def _chunks(self) -> Generator[Chunk, None, None]:
        """Train on the remaining epochs. An execution must end wherever a log or a checkpoint is due."""

    @abstractmethod
    def _all_epochs_done(self) -> bool: ...

    @abstractmethod
    def _after_execution(self, loss: float) -> None: ...

    @abstractmethod
    def _log_due(self, ends_epoch: bool) -> bool: ...

    @abstractmethod
    def _training_record(self) -> Record: ...

    @abstractmethod
    def _scores_epochs(self) -> bool: ...

    @abstractmethod
    def _score_epoch(self, record: Record) -> None:
        """Add the validation scores to `record`, and pass it to `state.compete`. The model has its averaged weights."""

    @abstractmethod
    def _keep_best(self) -> None:
        """Called while the model has the weights that have just scored best."""

    @abstractmethod
    def _after_log(self, record: Record) -> None: ...

    @abstractmethod
    def _checkpoint_due(self, ends_epoch: bool) -> bool: ...

    @abstractmethod
    def _write_checkpoint(self) -> None: ...
