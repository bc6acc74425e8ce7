"""The epochs of a run: trains on the engine, and logs, validates and saves checkpoints between executions."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.checkpoint import DamagedCheckpoint
from treadle.engine.core import Tensors
from treadle.engine.data import SyntheticData
from treadle.engine.distributed import world_group
from treadle.engine.trainer import Execution
from treadle.errors import InputError
from treadle.vision.data.dataset import Images
from treadle.vision.data.loading.augment import Augmentation
from treadle.vision.data.loading.augment_pillow import Distortion
from treadle.vision.data.loading.augment_torch import OnDevice
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.data.loading.loader import Inputs, TrainingBatches, in_chunks, training_reader
from treadle.vision.data.loading.reader import Reader
from treadle.vision.job import Job
from treadle.vision.networks.network import Network
from treadle.vision.runs.directory import RunDirectory
from treadle.vision.runs.history import History
from treadle.vision.runs.trackers import Tracker
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Scores
from treadle.vision.training import execution_timer
from treadle.vision.training.ema import Average
from treadle.vision.training.lr_schedule import learning_rate
from treadle.vision.training.throughput import Throughput
from treadle.vision.training.trainer import build_trainer, is_finite

log = logging.getLogger("treadle")


class Watcher(Protocol):
    def started(self, updates: int) -> None: ...
    def passed(self, name: str, done: int, total: int) -> None: ...
    def advanced(self, updates: int, loss: float, images_per_second: float) -> None: ...
    def logged(self, record: Record) -> None: ...


@dataclass(frozen=True)
class Feed:
    batches: Callable[[range], Iterable[Any]]
    """Gives the micro-batches of a range of updates."""
    validation: Inputs | None


class _Abandoned(BaseException):
    """Unwinds a compilation that nobody is waiting for."""


class Training:
    """Building it checks the model against the plan, and writes nothing. Only the first process has the directory."""

    def __init__(self, job: Job, network: Network, directory: RunDirectory, threads: Decoders) -> None:
        self._job, self._network, self._directory, self._threads = job, network, directory, threads
        self._everyone = world_group()
        self._on_first = self._everyone.from_rank_zero
        self.trainer = build_trainer(job, network)
        self.average = Average(network.program, job.recipe.weight_averaging)
        self.history = History()
        self.throughput = Throughput()
        self.scores: Scores | None = None
        """Of the latest validation."""
        self.best: Tensors = {}
        """The weights of `history.best`, in a run that is to end with them."""
        self.stopping = self.diverged = False

    @property
    def finished(self) -> bool:
        return self.trainer.updates == self._job.updates or self.history.stale >= (
            self._job.recipe.patience or math.inf
        )

    def stop(self) -> None:
        """Have `run` save a checkpoint and return after this update. Meant for a signal handler."""
        self.stopping = True
        self.trainer.end_execution()
        # Compiling takes minutes, and the update has changed nothing yet. But other processes would be left waiting.
        if self.trainer.compiling and self._everyone.size == 1:
            raise _Abandoned

    def pixel_feed(self, training: Images, validation: Images | None) -> Feed:
        job, recipe, view = self._job, self._job.recipe, self._network.card.view
        augmentation = Augmentation(**recipe.model_dump(include=set(Augmentation.__annotations__)))
        distortion = Distortion(**recipe.model_dump(include=set(Distortion.__annotations__)))
        shuffle, cache_bytes = recipe.shuffle and not recipe.deterministic, recipe.cache_mib << 20
        on_device = OnDevice(hardware.default_device()) if recipe.augment_on_device else None

        def batches(updates: range) -> Iterable[Any]:
            reader = training_reader(training, view, augmentation, self._threads, cache_bytes)
            real = TrainingBatches(reader, augmentation, job.plan, updates, recipe.seed, shuffle, distortion=distortion)
            if recipe.synthetic_data is not None and updates:
                return SyntheticData(next(iter(replace(real, updates=range(1)))), len(real), recipe.synthetic_data)
            return replace(real, on_device=on_device)

        return Feed(batches, Reader(validation, view, self._threads, cache_bytes) if validation else None)

    def resume(self) -> None:
        """Load the newest checkpoint that is whole, if there is one."""
        checkpoints = self._on_first(self._directory.checkpoints)
        while checkpoints:
            try:
                extra = self.trainer.load(checkpoints.pop())
            except DamagedCheckpoint as error:
                log.warning("%s; going on from %s", error, checkpoints[-1].name if checkpoints else "the start")
                continue
            if extra["data"] != self._job.data.labels_fingerprint():
                raise InputError(f"the training images are no longer those of the run in {self._directory.path}")
            self.history, self.average.tensors = History.from_stored(extra["history"]), extra["average"]
            self.best = extra.get("best", {})
            return

    def warm_up(self, feed: Feed) -> None:
        """Compile by running an update, and take it back."""
        with tempfile.TemporaryDirectory() as scratch:
            self.trainer.save(scratch)
            self.trainer.run(feed.batches(range(1)))
            self.trainer.load(scratch)

    def run(self, feed: Feed, watcher: Watcher, trackers: Sequence[Tracker], on_best: Callable[[], None]) -> bool:
        """Train to the end, or return False if stopped before. `on_best` finds the best weights in the network.

        Raises:
            FloatingPointError: The loss or the weights stopped being finite.
        """
        self.throughput = Throughput()
        try:
            if not self.finished:
                self._train(feed, watcher, trackers, on_best)
        except _Abandoned:
            self._save()
        if self.finished:
            self._check_weights()
        return self.finished

    def validate(self, inputs: Inputs) -> Record:
        self.scores = self.score(inputs)
        if not math.isfinite((scores := self.scores.summary())["loss"]):
            raise self._diverged("the validation loss became NaN or infinite", self.trainer.updates)
        return {f"validation_{name}": value for name, value in scores.items()}

    def score(self, inputs: Inputs) -> Scores:
        scores = self._network.task.scores()
        for chunk in in_chunks(inputs, *self._validation_batch):
            scores.add(self.trainer.predict(chunk), chunk.labels)
        return scores

    def outputs(self, inputs: Inputs) -> Tensor:
        return torch.cat([self.trainer.predict(chunk).float() for chunk in in_chunks(inputs, *self._validation_batch)])

    def averaged(self) -> Tensors:
        with self.average.applied():
            return self._network.snapshot()

    @property
    def _validation_batch(self) -> tuple[int, int]:
        """Its size, and how many run side by side."""
        plan = self._job.plan
        return self._job.recipe.validation_micro_batch_size or plan.micro_batch, self._everyone.size * plan.replicas

    def _train(self, feed: Feed, watcher: Watcher, trackers: Sequence[Tracker], on_best: Callable[[], None]) -> None:
        job, trainer, history, throughput = self._job, self.trainer, self.history, self.throughput
        start = time.perf_counter() - history.seconds
        with closing(
            execution_timer.executions(trainer, feed.batches(range(trainer.updates, job.updates)))
        ) as executions:
            for execution in executions:
                updates, loss = execution.updates, self._tally(execution)
                self.average.update(updates)
                before, history.seconds = history.seconds, time.perf_counter() - start
                if trainer.compiled and history.compile_seconds is None:
                    history.compile_seconds = history.seconds - before
                ends_epoch = updates % job.updates_per_epoch == 0
                throughput.add(execution.samples, ends_epoch=ends_epoch, compiled=trainer.compiled)
                watcher.advanced(updates, loss, throughput.images_per_second or 0)
                if updates % job.log_period == 0:
                    record = self._close_period(feed.validation if ends_epoch else None, on_best)
                    watcher.logged(record)
                    for tracker in trackers:
                        tracker.logged(record)
                stopping = self._everyone.any(self.stopping)
                is_best = history.best.get("updates") == updates >= job.first_checkpoint and job.monitored != "test"
                if (
                    stopping
                    or job.checkpoint_due(updates)
                    or ((is_best or self.finished) and job.recipe.ckpts_per_epoch)
                ):
                    self._save()
                if self.finished and updates < job.updates:
                    log.info("training ends early, after %d validations without a gain", history.stale)
                if stopping or self.finished:
                    return

    def _tally(self, execution: Execution) -> float:
        """Add an execution to the log period, and return its mean loss."""
        history, parts = self.history, self._job.plan.accumulation * self._job.plan.replicas
        losses = execution.outfeed["loss"].reshape(-1, parts).tolist()
        # Update by update, so that the rounding does not depend on where executions end.
        for update, row in enumerate(losses, start=execution.updates - len(losses) + 1):
            if not math.isfinite(loss := sum(row) / parts):
                raise self._diverged(f"the loss became {'NaN' if math.isnan(loss) else 'infinite'}", update)
            history.loss_sum += loss
        for name in self._network.task.metrics:
            for row in execution.outfeed[name].reshape(-1, parts).tolist():
                history.metric_sums[name] = history.metric_sums.get(name, 0) + sum(row) / parts
        history.updates += len(losses)
        return sum(map(sum, losses)) / (parts * len(losses))

    def _close_period(self, validation: Inputs | None, on_best: Callable[[], None]) -> Record:
        job, updates, history, throughput = self._job, self.trainer.updates, self.history, self.throughput
        record = {"updates": updates, "epoch": updates / job.updates_per_epoch, **history.means()}
        record |= {"learning_rate": learning_rate(job, updates - 1), "images_per_second": throughput.images_per_second}
        record |= {"seconds": history.seconds, "peak_memory_mib": hardware.peak_host_memory() >> 20}
        if job.plan.loss_scale is not None:
            record["loss_scale"] = self.trainer.loss_scale
        with throughput.paused(), ExitStack() as stack:
            if validation:
                stack.enter_context(self.average.applied())
                record |= self.validate(validation)
            chooses = job.monitored != "test"
            history.close_period(record, self._network.task, job.recipe.target_accuracy, chooses=chooses)
            if history.best is record:
                self.best = self._network.snapshot() if job.phased else {}
                on_best()
        history.size = self._on_first(lambda: self._directory.append_metrics(record))
        return record

    def _save(self) -> None:
        self._check_weights()
        updates, history, keep = self.trainer.updates, self.history, self._job.recipe.keep_checkpoints
        seen = np.append(self._job.inherited.seen, self._job.data.training.digests)
        extra = {"data": self._job.data.labels_fingerprint(), "history": asdict(history), "best": self.best}
        extra |= {"average": self.average.tensors, "seen": torch.from_numpy(np.unique(seen).view(np.int64))}
        self.trainer.save(self._directory.checkpoint(updates), extra=extra)
        if keep:
            best = None if self.best else history.best.get("updates")
            self._on_first(lambda: self._directory.prune(updates, keep, best))

    def _check_weights(self) -> None:
        """The update that ruins the weights still has a finite loss, and must not be saved as good."""
        if not is_finite(self._network):
            raise self._diverged("the weights became NaN or infinite", self.trainer.updates)

    def _diverged(self, what: str, update: int) -> FloatingPointError:
        newest = self._directory.newest_checkpoint()
        kept = f"the last good checkpoint is {newest}" if newest else "no checkpoint had been saved"
        return FloatingPointError(f"{what} at update {update}; {kept}; start a new run with a lower --learning-rate")
