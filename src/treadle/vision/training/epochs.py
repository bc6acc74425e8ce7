"""The epoch loop: runs `Trainer`, and logs, validates and checkpoints between executions (groups of updates)."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterable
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
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.augment import Augmentation
from treadle.vision.data.loading.augment_pillow import PillowAugmentation
from treadle.vision.data.loading.augment_torch import DeviceAugmenter
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.loader import InputSource, TrainingBatches, evaluation_chunks, training_reader
from treadle.vision.data.loading.reader import ImageReader
from treadle.vision.job import Job
from treadle.vision.networks.network import Network
from treadle.vision.run_files.directory import RunDirectory
from treadle.vision.run_files.trackers import Tracker
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Scores
from treadle.vision.training import execution_timer
from treadle.vision.training.ema import WeightEMA
from treadle.vision.training.history import History
from treadle.vision.training.lr_schedule import learning_rate
from treadle.vision.training.throughput import Throughput
from treadle.vision.training.trainer import build_trainer

log = logging.getLogger("treadle")


class ProgressListener(Protocol):
    def on_start(self, updates: int) -> None: ...
    def on_features(self, name: str, done: int, total: int) -> None: ...
    def on_progress(self, updates: int, loss: float, images_per_second: float) -> None: ...
    def on_log(self, record: Record) -> None: ...


@dataclass(frozen=True)
class Loaders:
    batches: Callable[[range], Iterable[Any]]
    """Returns the training micro-batches for a range of updates."""
    validation: InputSource | None


class _CompileAborted(BaseException):
    """Raised from the signal handler to abort a compilation, so that Ctrl-C takes effect at once."""


class Diverged(FloatingPointError):
    """The loss or the weights became NaN or infinite."""


class EpochLoop:
    """Trains a network. Creating one checks the model but writes no files. Only rank 0 uses the run directory."""

    def __init__(self, job: Job, network: Network, directory: RunDirectory, decoders: DecodePool) -> None:
        self._job, self._network, self._directory, self._decoders = job, network, directory, decoders
        self._world = world_group()
        self._on_rank_zero = self._world.from_rank_zero
        self.trainer = build_trainer(job, network)
        self.ema = WeightEMA(network, job.recipe.weight_averaging)
        self.history = History()
        self.throughput = Throughput()
        self.last_scores: Scores | None = None
        self.best: Tensors = {}
        """The best epoch's weights. Kept only when fine-tuning from a linear probe, which restores them at the end."""
        self.trackers: list[Tracker] = []
        self.stopping = False

    @property
    def finished(self) -> bool:
        patience = self._job.recipe.patience or math.inf
        return self.trainer.updates == self._job.updates or self.history.stale >= patience

    def stop(self) -> None:
        """Make `run` save a checkpoint and return after this update. Safe to call from a signal handler."""
        self.stopping = True
        self.trainer.end_execution()
        # Compiling takes minutes and has changed no weights yet, so abort it, unless other ranks would be left waiting.
        if self.trainer.compiling and self._world.size == 1:
            raise _CompileAborted

    def image_loaders(self, training: ImageSet, validation: ImageSet | None) -> Loaders:
        job, recipe, preprocessing = self._job, self._job.recipe, self._network.card.preprocessing
        augmentation = Augmentation(**recipe.model_dump(include=set(Augmentation.__annotations__)))
        distortion = PillowAugmentation(**recipe.model_dump(include=set(PillowAugmentation.__annotations__)))
        shuffle, cache_bytes = recipe.shuffle and not recipe.deterministic, recipe.cache_mib << 20
        on_device = DeviceAugmenter(hardware.default_device()) if recipe.augment_on_device else None

        def batches(updates: range) -> Iterable[Any]:
            reader = training_reader(training, preprocessing, augmentation, self._decoders, cache_bytes)
            real = TrainingBatches(reader, augmentation, job.plan, updates, recipe.seed, shuffle, distortion=distortion)
            if recipe.synthetic_data is not None and updates:
                return SyntheticData(next(iter(replace(real, updates=range(1)))), len(real), recipe.synthetic_data)
            return replace(real, on_device=on_device)

        validation_reader = ImageReader(validation, preprocessing, self._decoders, cache_bytes) if validation else None
        return Loaders(batches, validation_reader)

    def resume(self) -> None:
        """Load the newest undamaged checkpoint, if there is one."""
        checkpoints = self._on_rank_zero(self._directory.checkpoints)
        while checkpoints:
            try:
                extra = self.trainer.load(checkpoints.pop())
            except DamagedCheckpoint as error:
                log.warning("%s; resuming from %s", error, checkpoints[-1].name if checkpoints else "the start")
                continue
            if extra["data"] != self._job.data.labels_fingerprint():
                raise InputError(f"the training images differ from those of the run in {self._directory.path}")
            self.history, self.ema.tensors = History.from_stored(extra["history"]), extra["average"]
            self.best = extra.get("best", {})
            return

    def warm_up(self, loaders: Loaders) -> None:
        """Trigger compilation by running one update, then restore the state from before it."""
        with tempfile.TemporaryDirectory() as scratch:
            self.trainer.save(scratch)
            self.trainer.run(loaders.batches(range(1)))
            self.trainer.load(scratch)

    def run(self, loaders: Loaders, listener: ProgressListener, on_best: Callable[[], None]) -> bool:
        """Train to the end, or return False if stopped early. `on_best` runs while the network has the best weights.

        Raises:
            FloatingPointError: The loss or the weights stopped being finite.
        """
        self.throughput = Throughput()
        try:
            if not self.finished:
                self._train(loaders, listener, on_best)
        except _CompileAborted:
            self._save_checkpoint()
        if self.finished:
            self._check_weights()
        return self.finished

    def validate(self, inputs: InputSource) -> Record:
        self.last_scores = self.score(inputs)
        if not math.isfinite((scores := self.last_scores.summary())["loss"]):
            raise Diverged(f"the validation loss became NaN or infinite at update {self.trainer.updates}")
        return {f"validation_{name}": value for name, value in scores.items()}

    def score(self, inputs: InputSource) -> Scores:
        scores = self._network.task.scores()
        for chunk in evaluation_chunks(inputs, *self._validation_batch):
            scores.add(self.trainer.predict(chunk), chunk.labels)
        return scores

    def outputs(self, inputs: InputSource) -> Tensor:
        chunks = evaluation_chunks(inputs, *self._validation_batch)
        return torch.cat([self.trainer.predict(chunk).float() for chunk in chunks])

    def ema_snapshot(self) -> Tensors:
        with self.ema.applied():
            return self._network.snapshot()

    @property
    def _validation_batch(self) -> tuple[int, int]:
        """The validation micro-batch size, and the number of micro-batches that run in parallel."""
        plan = self._job.plan
        return self._job.recipe.validation_micro_batch_size or plan.micro_batch, self._world.size * plan.replicas

    def _train(self, loaders: Loaders, listener: ProgressListener, on_best: Callable[[], None]) -> None:
        job, trainer, history, throughput = self._job, self.trainer, self.history, self.throughput
        start = time.perf_counter() - history.seconds
        batches = loaders.batches(range(trainer.updates, job.updates))
        with closing(execution_timer.executions(trainer, batches)) as executions:
            for execution in executions:
                updates, loss = execution.updates, self._accumulate(execution)
                self.ema.update(updates)
                before, history.seconds = history.seconds, time.perf_counter() - start
                if trainer.compiled and history.compile_seconds is None:
                    history.compile_seconds = history.seconds - before
                ends_epoch = updates % job.updates_per_epoch == 0
                throughput.add(execution.samples, ends_epoch=ends_epoch, compiled=trainer.compiled)
                listener.on_progress(updates, loss, throughput.images_per_second or 0)
                if updates % job.log_period == 0:
                    record = self._end_log_period(loaders.validation if ends_epoch else None, on_best)
                    listener.on_log(record)
                    for tracker in self.trackers:
                        tracker.on_log(record)
                stopping = self._world.any(self.stopping)
                is_best = history.best.get("updates") == updates >= job.first_checkpoint and job.monitored_set != "test"
                worth_keeping = (is_best or self.finished) and job.recipe.ckpts_per_epoch
                if stopping or job.checkpoint_due(updates) or worth_keeping:
                    self._save_checkpoint()
                if self.finished and updates < job.updates:
                    log.info("stopping early, after %d validations without improvement", history.stale)
                if stopping or self.finished:
                    return

    def _accumulate(self, execution: Execution) -> float:
        """Add an execution's losses and metrics to the current log period, and return its mean loss."""
        history, per_update = self.history, self._job.plan.accumulation * self._job.plan.replicas
        losses = execution.outfeed["loss"].reshape(-1, per_update).tolist()
        # Sum one update at a time, so that rounding does not depend on how updates are grouped into executions.
        for update, row in enumerate(losses, start=execution.updates - len(losses) + 1):
            if not math.isfinite(loss := sum(row) / per_update):
                raise Diverged(f"the loss became {'NaN' if math.isnan(loss) else 'infinite'} at update {update}")
            history.loss_sum += loss
        for name in self._network.task.metrics:
            for row in execution.outfeed[name].reshape(-1, per_update).tolist():
                history.metric_sums[name] = history.metric_sums.get(name, 0) + sum(row) / per_update
        history.updates += len(losses)
        return sum(map(sum, losses)) / (per_update * len(losses))

    def _end_log_period(self, validation: InputSource | None, on_best: Callable[[], None]) -> Record:
        job, updates, history, throughput = self._job, self.trainer.updates, self.history, self.throughput
        record = {"updates": updates, "epoch": updates / job.updates_per_epoch, **history.means()}
        record |= {"learning_rate": learning_rate(job, updates - 1), "images_per_second": throughput.images_per_second}
        record |= {"seconds": history.seconds, "peak_memory_mib": hardware.peak_host_memory() >> 20}
        if job.plan.loss_scale is not None:
            record["loss_scale"] = self.trainer.loss_scale
        with throughput.paused(), ExitStack() as stack:
            if validation:
                stack.enter_context(self.ema.applied())
                record |= self.validate(validation)
            selects_best = job.monitored_set != "test"
            history.close_period(record, self._network.task, job.recipe.target_accuracy, selects_best=selects_best)
            if history.best is record:
                self.best = self._network.snapshot() if job.has_probe else {}
                on_best()
        history.size = self._on_rank_zero(lambda: self._directory.append_metrics(record))
        return record

    def _save_checkpoint(self) -> None:
        self._check_weights()
        updates, history, keep = self.trainer.updates, self.history, self._job.recipe.keep_checkpoints
        seen = np.append(self._job.inherited.seen, self._job.data.training.digests)
        extra = {"data": self._job.data.labels_fingerprint(), "history": asdict(history), "best": self.best}
        extra |= {"average": self.ema.tensors, "seen": torch.from_numpy(np.unique(seen).view(np.int64))}
        self.trainer.save(self._directory.checkpoint(updates), extra=extra)
        if keep:
            best = None if self.best else history.best.get("updates")
            self._on_rank_zero(lambda: self._directory.prune(updates, keep, best))

    def _check_weights(self) -> None:
        """Raise if a weight is not finite. The loss can't show this, because it is computed before the update."""
        finite = [tensor.isfinite().all().cpu() for tensor in self._network.tensors().values()]
        if not torch.stack(finite).all():
            raise Diverged(f"the weights became NaN or infinite at update {self.trainer.updates}")
