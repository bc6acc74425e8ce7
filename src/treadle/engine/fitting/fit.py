"""`Trainer.fit`: the epoch loop over the user's own data, with its checkpoints and its resume."""

import itertools
import logging
import math
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from treadle import files
from treadle.engine import checkpoint
from treadle.engine.core import Program, Tensors
from treadle.engine.data import Outfeed, length_of
from treadle.engine.fitting.cursor import Cursor, copies, cursor_for, for_infeed
from treadle.engine.fitting.directory import FitDirectory, run_settings
from treadle.engine.fitting.epoch_loop import BaseEpochLoop, Chunk, Diverged, Trainable
from treadle.engine.fitting.generators import Generators, pack, unpack
from treadle.engine.fitting.options import FitOptions
from treadle.engine.fitting.signals import pass_on, stop_on_signal
from treadle.engine.fitting.state import History, LoopState, Means
from treadle.engine.loop import Loop
from treadle.engine.reporting import (
    Csv,
    Logger,
    MetricsFile,
    Record,
    TensorBoard,
    WeightsAndBiases,
    progress_bar,
    speed_text,
)
from treadle.errors import DimensionError, InputError

log = logging.getLogger("treadle")

CHECKPOINT_SECONDS = 600


@dataclass(frozen=True)
class TrainerParts:
    """What `fit` needs of a `Trainer` besides its public members."""

    loop: Loop
    program: Program
    optimizers: Sequence[torch.optim.Optimizer]
    names: Collection[str]
    """The loss and the metrics that are known before anything has run."""
    executions: Callable[[Iterable[Any], int | None, Callable[[int], bool]], Generator[Any, None, None]]
    """Takes the batches, the update at which the run will end, and a test for the updates that end an execution."""
    score: Callable[[Iterable[Any]], Record]
    end_epoch: Callable[[int, Mapping[str, Any], Mapping[str, float]], None]
    callback: Callable[[int, int, Tensors], object] | None
    """Takes the fields of an `Execution`."""


@dataclass
class _FitState(LoopState):
    records: list[Record] = field(default_factory=list)
    in_epoch: bool = False
    first_update: int = 0
    updates_per_epoch: int | None = None
    grad_norm: float = math.nan
    infinite: list[str] = field(default_factory=list)
    """The tensors that held an infinity from the start, such as a mask. They are neither averaged nor checked."""


class Fit(BaseEpochLoop[Trainable, _FitState]):
    """One call of `Trainer.fit`."""

    def __init__(self, trainer: Trainable, parts: TrainerParts, options: FitOptions) -> None:
        if not parts.optimizers:
            raise InputError("fit needs an optimizer, but this Trainer has none")
        self._parts, self._options, self._plan = parts, options, parts.loop.plan
        length = length_of(options.batches)
        state = _FitState(first_update=trainer.updates, updates_per_epoch=length and parts.loop.updates_in(length))
        super().__init__(trainer, state, self._plan, self._changing_tensors, options.weight_averaging, options.patience)
        state.infinite = [name for name, x in self._changing_tensors().items() if x.isinf().any() & ~x.isnan().any()]
        self._directory = None if options.directory is None else FitDirectory(files.absolute(Path(options.directory)))
        self._cursors: dict[str, Cursor] = {
            name: cursor_for(data, parts.loop.shard_filter, self._plan.replicas, resumable=bool(self._directory))
            for name, data in (("validation", options.validation), ("training", options.batches))
            if data is not None
        }
        self._generators = Generators(parts.program if self._directory else None)
        self._rest: Iterable[Any] = ()
        """After a resume, the remaining batches of the interrupted epoch."""
        self._since_step_log = Means()
        self._for_callback: list[tuple[int, Tensors]] = []
        """The samples and outfeeds of the executions that the trainer's callback has not seen."""
        self._best: Tensors = {}
        self._norm_read_at, self._saved_at = trainer.updates, time.monotonic()
        self._bar = progress_bar() if options.progress and self._world.rank == 0 else None

    def run(self) -> History:
        options, caught = self._options, list[int]()
        if self._monitor_is_known():
            options.direction()
        with ExitStack() as stack:
            for cursor in self._cursors.values():
                stack.callback(cursor.close)
            if self._bar:
                stack.callback(self._bar.close)
            if directory := self._directory:
                self._open(directory, stack)
                caught = stack.enter_context(stop_on_signal(self.stop))
            self._first_update = self.state.first_update
            if not self.finished:
                self._show("starting")
                self._train()
            if self.finished:
                self._finish()
            self._on_rank_zero(lambda: None)  # Wait for rank 0's loggers, since torchrun kills all once one has exited.
        if directory and (caught or not self.finished):
            if self._world.rank == 0:
                log.warning(
                    "fit stopped after update %d; resume=True continues from %s", self.trainer.updates, directory.last
                )
            pass_on(caught)
        return History(self.state.records, self.state.best or None, not self._all_epochs_done())

    def _changing_tensors(self) -> Tensors:
        program = self._parts.program
        tensors = {name: weight for name, weight in program.weights().items() if weight.requires_grad} | program.state()
        return {name: x for name, x in tensors.items() if x.layout == torch.strided and name not in self.state.infinite}

    def _model_tensors(self) -> Tensors:
        return self._parts.program.weights() | self._parts.program.state()

    def _finish(self) -> None:
        """Leave the model with the weights that the options ask for."""
        self._check_weights()
        self.ema.apply()
        if self._options.restores_best and self.state.best:
            if (directory := self._directory) is not None:
                self._best = self._on_rank_zero(lambda: checkpoint.read(directory.best, "model"))
            with torch.no_grad():
                for name, tensor in self._model_tensors().items():
                    tensor.copy_(self._best[name])
        for logger in self.loggers:
            logger.on_finish(self.state.latest | {f"best_{name}": value for name, value in self.state.best.items()})

    # Training

    def _chunks(self) -> Generator[Chunk, None, None]:
        state, cursor, loop = self.state, self._cursors["training"], self._parts.loop
        length = length_of(self._options.batches)
        planned = length and state.first_update + self._options.epochs * loop.updates_in(length)
        while True:
            batches = self._rest if state.in_epoch else cursor.open(loop.train_state.epochs)
            if not (state.in_epoch or state.records or self._monitor_is_known()):
                batches = self._try_monitor(batches)
            state.in_epoch, self._rest = True, ()
            with closing(self._parts.executions(for_infeed(batches), planned, self._ends_execution)) as executions:
                for execution in executions:
                    sizes = execution.outfeed.pop("samples").double()
                    if self._parts.callback:
                        self._for_callback.append((execution.samples, execution.outfeed))
                    count = cursor.consume(execution.outfeed["loss"].numel())  # Without the padding of a short step.
                    scalars = {name: values for name, values in execution.outfeed.items() if values.ndim == 2}
                    scalars["samples"] = sizes / self._plan.micro_batch
                    yield Chunk(execution.samples, {k: v.flatten()[:count].tolist() for k, v in scalars.items()}, False)
            self._check_not_empty("batches", cursor)
            self._call_back()
            state.in_epoch, state.updates_per_epoch = False, loop.updates_in(cursor.loaded)
            yield Chunk(0, {}, ends_epoch=True)

    def _ends_execution(self, updates: int) -> bool:
        options = self._options
        periods = self._plan.updates_per_execution, options.checkpoint_every, self._directory and options.log_every
        return options.weight_averaging > 0 or any(period and updates % period == 0 for period in periods)

    def _check_not_empty(self, name: str, cursor: Cursor) -> None:
        if not cursor.loaded:
            advice = "; pass data whose __iter__ starts again" if self.state.records else ""
            raise DimensionError(f"{name} is empty in epoch {len(self.state.records) + 1}{advice}")

    def _all_epochs_done(self) -> bool:
        return len(self.state.records) >= self._options.epochs

    def _add_update(self, values: Mapping[str, Sequence[float]]) -> None:
        super()._add_update(values)
        self._since_step_log.add(values, self._per_update)

    def _on_bad_loss(self, message: str) -> None:
        """Go on, as the plain loop would, if the weights are unharmed. Loss scaling may have skipped the update."""
        try:
            self._check_weights()
        except Diverged:
            raise Diverged(message) from None

    def _after_execution(self, loss: float) -> None:
        options, updates = self._options, self.trainer.updates
        if self._directory and options.log_every and updates % options.log_every == 0:
            means = {f"step_{k.removeprefix('training_')}": v for k, v in self._since_step_log.means().items()}
            self._since_step_log.reset()
            self._write_log({"updates": updates, **means, **self._optimizer_record()})
        # The callback sees the plan's executions, so that neither the clock nor an interruption changes what it does.
        if updates % self._plan.updates_per_execution == 0:
            self._call_back()
        self._show(f"loss {loss:.3f}")

    def _show(self, status: str) -> None:
        if self._bar:
            state, epochs = self.state, self._options.epochs
            done, total = self.trainer.updates - state.first_update, (state.updates_per_epoch or 0) * epochs or None
            if rate := self.throughput.samples_per_second:
                status += "  " + speed_text(rate, "samples", total and max(total - done, 0) * self._plan.global_batch)
            self._bar.show(f"epoch {len(state.records) + 1}/{epochs}", done, total, status)

    def _call_back(self) -> None:
        parts, self._for_callback = self._for_callback, []
        if parts and self._parts.callback:
            joined = Outfeed(dict.fromkeys(parts[0][1], "all"), self._plan.replicas)
            for _, outfeed in parts:
                joined.add_execution(outfeed)
            self._parts.callback(self.trainer.updates, sum(samples for samples, _ in parts), joined.drain())

    # The end of an epoch

    def _log_due(self, ends_epoch: bool) -> bool:
        return ends_epoch

    def _training_record(self) -> Record:
        state = self.state
        record = {"epoch": len(state.records) + 1, "updates": self.trainer.updates, **state.means()}
        timing = {"samples_per_second": self.throughput.samples_per_second, "seconds": state.seconds}
        return record | self._optimizer_record() | timing

    def _optimizer_record(self) -> Record:
        rate = self._parts.optimizers[0].param_groups[0].get("lr")
        record = {"grad_norm": self._grad_norm(), "learning_rate": None if rate is None else float(rate)}
        return record if self._plan.loss_scale is None else record | {"loss_scale": self.trainer.loss_scale}

    def _grad_norm(self) -> float:
        """Return the last update's gradient norm. After a resume, only the saved state has it."""
        if self._norm_read_at != self.trainer.updates:
            self._norm_read_at, self.state.grad_norm = self.trainer.updates, self.trainer.grad_norm
        return self.state.grad_norm

    def _scores_epochs(self) -> bool:
        return True

    def _score_epoch(self, record: Record) -> None:
        options, epoch = self._options, self._parts.loop.train_state.epochs
        scores = {name.removeprefix("training_"): value for name, value in record.items()}
        if cursor := self._cursors.get("validation"):
            self._show("validating")
            batches = cursor.open(epoch)
            cursor.consume(sys.maxsize)
            try:
                scores = self._parts.score(for_infeed(batches))
            except DimensionError:
                self._check_not_empty("validation", cursor)
                raise
            record |= {f"validation_{name}": value for name, value in scores.items()}
        self._options.check_monitor(record)
        score, sign = record[options.monitored], 1 if options.direction() == "max" else -1
        if not math.isfinite(score) and self._world.rank == 0:
            log.warning(
                "%s is %s in epoch %d, which counts as no improvement", options.monitored, score, record["epoch"]
            )
        self.state.compete(record, lambda each: sign * each[options.monitored], eligible=math.isfinite(score))
        self.state.records.append(record)
        self._parts.end_epoch(epoch + 1, scores, {options.direction(): score})

    def _keep_best(self) -> None:
        if self._directory:
            self._check_weights()
            self.trainer.save(self._directory.best, extra=self.state.best)
        elif self._options.restores_best:
            self._best = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._model_tensors().items()}

    def _after_log(self, record: Record) -> None:
        if self._bar:
            shown = (name for name in record if name.startswith(("loss", "training_", "validation_", "grad_norm")))
            scores = [f"{name} {record[name]:.4g}" for name in shown if isinstance(record[name], float)]
            self._bar.say("  ".join([f"epoch {record['epoch']}/{self._options.epochs}", *scores]))
        if self._options.on_epoch:
            self._options.on_epoch(dict(record))

    def _monitor_is_known(self) -> bool:
        return self._options.monitored in self._options.record_of(dict.fromkeys(self._parts.names, 0.0))

    def _try_monitor(self, batches: Iterable[Any]) -> Iterable[Any]:
        """Check the monitored name before training, on the first micro-step, since a loss may return extra names."""
        rest = iter(batches)
        first, scores = copies(rest, self._plan.replicas), None
        with suppress(InputError):  # The model may have no loss in inference. The first epoch's record is checked too.
            scores = self._parts.score(first)
        if scores:
            self._options.check_monitor(self._options.record_of(scores))
        self._options.direction()
        return batches if type(batches) in (list, tuple) else itertools.chain(first, rest)

    # Checkpoints

    def _open(self, directory: FitDirectory, stack: ExitStack) -> None:
        """Claim the folder, resume or write the starting checkpoint, and open the logs."""
        settings = run_settings(self._options, self._plan, self._model_tensors(), self._parts.optimizers)
        resume = bool(self._options.resume)
        if found := self._on_rank_zero(lambda: stack.enter_context(directory.opened(settings, resume=resume))):
            self._resume(found)
        else:
            self.trainer.save(directory.start, extra=self._resume_state())
        file = self.metrics_file = MetricsFile(directory.path)
        makers: dict[str, Callable[[], Logger]] = {
            "csv": lambda: Csv(directory.path),
            "tensorboard": lambda: TensorBoard(directory.path, self.trainer.updates),
            "wandb": lambda: WeightsAndBiases(directory.path, settings),
        }

        def open_logs() -> None:
            file.rewind(self.state.size)
            for name in dict.fromkeys(self._options.loggers):
                self.loggers.append(stack.enter_context(closing(makers[name]())))

        self._on_rank_zero(open_logs)

    def _checkpoint_due(self, ends_epoch: bool) -> bool:
        if not self._directory or ends_epoch:
            return bool(self._directory)
        if every := self._options.checkpoint_every:
            return self.trainer.updates % every == 0
        return self._world.any(time.monotonic() - self._saved_at > CHECKPOINT_SECONDS)

    def _write_checkpoint(self) -> None:
        assert self._directory
        self.trainer.save(self._directory.last, extra=self._resume_state())
        self._on_rank_zero(self._directory.remove_start)
        self._saved_at = time.monotonic()

    def _resume_state(self) -> Record:
        self._grad_norm()
        own = {"generators": pack(self._generators.states())} | {k: v.state() for k, v in self._cursors.items()}
        state = {"state": asdict(self.state), "since_step_log": asdict(self._since_step_log)}
        return state | {
            "average": self.ema.tensors,
            "callback": self._for_callback,
            "ranks": self._world.all_gather(own),
        }

    def _resume(self, folder: Path) -> None:
        """Return to the place in the data first, so that a refusal leaves the model as it was."""
        options, world = self._options, self._world
        saved = self._on_rank_zero(lambda: checkpoint.read(folder, "extra"))
        state = _FitState(**saved["state"])
        if (begun := len(state.records) + state.in_epoch) > options.epochs:
            raise InputError(f"the run in {folder.parent} has reached epoch {begun}, but epochs={options.epochs}")
        # On another number of processes, each has other batches than before, so their digests cannot be compared.
        same_layout = len(saved["ranks"]) == world.size
        own = saved["ranks"][world.rank if same_layout else 0]
        self._generators.restore(unpack(own["generators"]))
        for name, cursor in self._cursors.items():  # Training is last, as its states of shared generators must win.
            self._rest, same = cursor.restore(own[name])
            if world.any(not same) and same_layout and options.resume != "inexact":
                raise InputError(
                    f"the {name} data does not repeat the last batch that the run in {folder.parent} used. It is other "
                    "data, or its random numbers are not seeded, or it has other state, which it can give through "
                    "state_dict() and load_state_dict(). Pass resume='inexact' to continue regardless"
                )
        self.trainer.load(folder)
        self.state, self._since_step_log = state, Means(**saved["since_step_log"])
        self.ema.tensors, self._for_callback, self._norm_read_at = (
            saved["average"],
            saved["callback"],
            self.trainer.updates,
        )
