"""Runs the engine's epoch loop on images, with the job's schedule, scores and run directory."""

import logging
import math
import tempfile
from collections.abc import Callable, Generator, Iterable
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
from treadle.engine.fitting import BaseEpochLoop, Chunk, Diverged
from treadle.engine.trainer import Trainer
from treadle.errors import InputError
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.augment import Augmentation
from treadle.vision.data.loading.augment_pillow import PillowAugmentation
from treadle.vision.data.loading.augment_torch import DeviceAugmenter
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.loader import TrainingBatches, training_reader
from treadle.vision.data.loading.reader import ImageReader, InputSource, evaluation_chunks
from treadle.vision.data.splits.sampling import uniform
from treadle.vision.distillation.batches import TaughtBatches, images_of
from treadle.vision.distillation.teacher import Teacher
from treadle.vision.job import Job
from treadle.vision.networks.network import Network
from treadle.vision.run_files.directory import RunDirectory
from treadle.vision.scoring import metrics, thresholds
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Scores
from treadle.vision.training.history import History
from treadle.vision.training.lr_schedule import learning_rate
from treadle.vision.training.trainer import build_trainer

log = logging.getLogger("treadle")

_THRESHOLD_IMAGES = 1000, 20_000
"""Without a probe, thresholds are tuned on a tenth of the training images, within these limits."""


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


class EpochLoop(BaseEpochLoop[Trainer, History]):
    """Trains a network. Creating one checks the model but writes no files. Only rank 0 uses the run directory."""

    def __init__(self, job: Job, network: Network, directory: RunDirectory, decoders: DecodePool) -> None:
        self.teacher = Teacher(job, network, decoders) if job.recipe.teacher else None
        network.notes = [*network.notes, *(self.teacher.notes if self.teacher else ())]
        trainer, recipe = build_trainer(job, network, self.teacher), job.recipe
        super().__init__(trainer, History(), job.plan, network.tensors, recipe.weight_averaging, recipe.patience)
        self._job, self._network, self._directory, self._decoders = job, network, directory, decoders
        self.metrics_file = directory.metrics
        self.last_scores: Scores | None = None
        self.best: Tensors = {}
        """The best epoch's weights. Kept only when fine-tuning from a linear probe, which restores them at the end."""
        self.metric = metrics.by_name(job.metric)
        self._thresholds_update: int | None = None

    def stop(self) -> None:
        super().stop()
        # Compiling takes minutes and has changed no weights yet, so abort it, unless other ranks would be left waiting.
        if self.trainer.compiling and self._world.size == 1:
            raise _CompileAborted

    def image_loaders(self, training: ImageSet, validation: ImageSet | None) -> Loaders:
        job, recipe, preprocessing = self._job, self._job.recipe, self._network.card.preprocessing
        augmentation = Augmentation(**recipe.model_dump(include=set(Augmentation.__annotations__)))
        distortion = PillowAugmentation(**recipe.model_dump(include=set(PillowAugmentation.__annotations__)))
        shuffle, cache_bytes = recipe.shuffle and not recipe.deterministic, recipe.cache_mib << 20
        on_device = DeviceAugmenter(hardware.device_for(job.plan.precision)) if recipe.augment_on_device else None
        labels = self._network.task.encode(training.labels)
        training = images_of(job) if self.teacher else replace(training, labels=labels)

        def batches(updates: range) -> Iterable[Any]:
            reader = training_reader(training, preprocessing, augmentation, self._decoders, cache_bytes)
            real = TrainingBatches(reader, augmentation, job.plan, updates, recipe.seed, shuffle, distortion=distortion)
            if recipe.synthetic_data is not None and updates:
                return SyntheticData(next(iter(replace(real, updates=range(1)))), len(real), recipe.synthetic_data)
            real = replace(real, on_device=on_device)
            return TaughtBatches(real, job, self.teacher, labels) if self.teacher else real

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
            self.state, self.ema.tensors = History.from_stored(extra["history"]), extra["average"]
            self.best = extra.get("best", {})
            return

    def warm_up(self, loaders: Loaders) -> None:
        """Trigger compilation by running one update, then restore the state from before it."""
        with ExitStack() as stack:
            # A sharded run's processes all write, so the folder must be on the disk that they share.
            place = self._directory.path if self._job.plan.shard != "none" else None
            scratch = self._on_rank_zero(lambda: stack.enter_context(tempfile.TemporaryDirectory(dir=place)))
            self.trainer.save(scratch)
            self.trainer.run(loaders.batches(range(1)))
            self.trainer.load(scratch)

    def run(self, loaders: Loaders, listener: ProgressListener, on_best: Callable[[], None]) -> bool:
        """Train to the end, or return False if stopped early. `on_best` runs while the network has the best weights.

        Raises:
            FloatingPointError: The loss or the weights stopped being finite.
        """
        self._loaders, self._listener, self._on_best = loaders, listener, on_best
        try:
            if not self.finished:
                self._train()
        except _CompileAborted:
            self._save_checkpoint()
        if self.finished:
            self._check_weights()
        return self.finished

    def tune_thresholds(self) -> None:
        """Tune a multi-label model's thresholds for its current weights, on training images, which are never scored."""
        if not (card := self._network.card).thresholds:
            return
        images, (least, most) = self._job.data.training, _THRESHOLD_IMAGES
        order = np.argsort(uniform(images.digests, self._job.recipe.seed, "thresholds"), kind="stable")
        images = images.select(np.sort(order[: min(max(len(images) // 10, least), most)]))
        outputs = self.outputs(ImageReader(images, card.preprocessing, self._decoders))
        self._network.card = card.with_thresholds(thresholds.tune(outputs.numpy(), images.labels))

    def update_thresholds(self) -> None:
        """Tune the thresholds if training has changed the weights. A fine-tuned probe keeps the probe's thresholds."""
        if self.trainer.updates not in (0, self._thresholds_update) and not self._job.has_probe:
            self.tune_thresholds()
            self._thresholds_update = self.trainer.updates

    def validate(self, inputs: InputSource) -> Record:
        self.last_scores = self.score(inputs)
        if not math.isfinite((scores := self.last_scores.summary())["loss"]):
            raise Diverged(f"the validation loss became NaN or infinite at update {self.trainer.updates}")
        return {f"validation_{name}": value for name, value in scores.items()}

    def score(self, inputs: InputSource) -> Scores:
        scores = self._network.task.scores()
        for chunk in evaluation_chunks(inputs, *self._validation_batch):
            scores.add(self.trainer.predict(chunk).double().numpy(), chunk.labels)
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

    def _chunks(self) -> Generator[Chunk, None, None]:
        """All epochs are one stream, so that prefetching continues across their ends."""
        job, trainer = self._job, self.trainer
        with closing(trainer.executions(self._loaders.batches(range(trainer.updates, job.updates)))) as executions:
            for execution in executions:
                values = {name: tensor.flatten().tolist() for name, tensor in execution.outfeed.items()}
                yield Chunk(execution.samples, values, execution.updates % job.updates_per_epoch == 0)

    def _all_epochs_done(self) -> bool:
        return self.trainer.updates == self._job.updates

    def _after_execution(self, loss: float) -> None:
        self._listener.on_progress(self.trainer.updates, loss, self.throughput.samples_per_second or 0)

    def _log_due(self, ends_epoch: bool) -> bool:
        return self.trainer.updates % self._job.log_period == 0

    def _training_record(self) -> Record:
        job, updates, rate = self._job, self.trainer.updates, self.throughput.samples_per_second
        record = {"updates": updates, "epoch": updates / job.updates_per_epoch, **self.state.means()}
        record |= {"learning_rate": learning_rate(job, updates - 1), "images_per_second": rate}
        record |= {"seconds": self.state.seconds, "peak_memory_mib": hardware.peak_host_memory() >> 20}
        return record if job.plan.loss_scale is None else record | {"loss_scale": self.trainer.loss_scale}

    def _scores_epochs(self) -> bool:
        return bool(self._loaders.validation)

    def _score_epoch(self, record: Record) -> None:
        assert self._loaders.validation
        self.update_thresholds()
        record |= self.validate(self._loaders.validation)
        self.state.rank(record, self.metric, selects_best=self._job.monitored_set != "test")
        self.state.check_target(record, self._job.recipe.target_accuracy)

    def _keep_best(self) -> None:
        self.best = self._network.snapshot() if self._job.has_probe else {}
        self._on_best()

    def _after_log(self, record: Record) -> None:
        self._listener.on_log(record)

    def _checkpoint_due(self, ends_epoch: bool) -> bool:
        job, updates = self._job, self.trainer.updates
        is_best = self.state.best.get("updates") == updates >= job.first_checkpoint and job.monitored_set != "test"
        return job.checkpoint_due(updates) or ((is_best or self.finished) and job.recipe.ckpts_per_epoch > 0)

    def _write_checkpoint(self) -> None:
        updates, history, keep = self.trainer.updates, self.state, self._job.recipe.keep_checkpoints
        seen = np.append(self._job.inherited.seen, self._job.data.training.digests)
        extra = {"data": self._job.data.labels_fingerprint(), "history": asdict(history), "best": self.best}
        extra |= {"average": self.ema.tensors, "seen": torch.from_numpy(np.unique(seen).view(np.int64))}
        self.trainer.save(self._directory.checkpoint(updates), extra=extra)
        if keep:
            best = None if self.best else history.best.get("updates")
            self._on_rank_zero(lambda: self._directory.prune(updates, keep, best))
