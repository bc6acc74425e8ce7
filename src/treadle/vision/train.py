"""Carries out a job: trains on the engine, and logs, validates and saves between executions."""

import math
import os
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from treadle.engine import cluster, hardware
from treadle.engine.infeed import SyntheticData
from treadle.engine.trainer import Execution
from treadle.errors import InputError
from treadle.vision import classifier
from treadle.vision.data.augment import Augmentation
from treadle.vision.data.dataset import Images
from treadle.vision.data.decode import UnreadableImage
from treadle.vision.data.loader import Reader, TrainingBatches
from treadle.vision.job import Job
from treadle.vision.run_directory import RunDirectory
from treadle.vision.schedule import learning_rate
from treadle.vision.throughput import Throughput

Record = dict[str, Any]


class Watcher(Protocol):
    def started(self, updates: int) -> None: ...
    def advanced(self, updates: int, loss: float, images_per_second: float) -> None: ...
    def logged(self, record: Record) -> None: ...


class _Abandoned(BaseException):
    """Unwinds a compilation that nobody is waiting for."""


@dataclass
class _Log:
    """The state of metrics.jsonl. Checkpoints hold it, so that a resumed run writes the same lines."""

    loss_sum: float = 0.0
    accuracy_sum: float = 0.0
    updates: int = 0
    size: int = 0
    latest: Record = field(default_factory=dict)


class Training:
    """Building it checks the model against the data, and writes nothing. Only the first process has the directory."""

    def __init__(self, job: Job, directory: RunDirectory) -> None:
        self._job = job
        self._directory = directory
        self._everyone = cluster.world()
        self._on_first = self._everyone.from_first
        self.model = classifier.build_model(job)
        self._trainer = classifier.build_trainer(job, self.model)
        self._log = _Log()
        self._stopping = False

    def stop(self) -> None:
        """Have `run` save a checkpoint and return after this update. Meant for a signal handler."""
        self._stopping = True
        self._trainer.end_execution()
        # Compiling takes minutes, and the update has changed nothing yet. But other processes would be left waiting.
        if self._trainer.compiling and self._everyone.size == 1:
            raise _Abandoned

    def run(self, watcher: Watcher, *, resume: bool) -> Record | None:
        """Train to the end and return the summary, or return None if stopped before.

        Raises:
            FloatingPointError: The loss or the weights stopped being finite.
        """
        job, directory = self._job, self._directory
        threads = job.recipe.pipeline_num_parallel or os.cpu_count()
        if len(set(self._everyone.gather(job.data.fingerprint()))) > 1:
            raise InputError("the processes have found different images; every host needs the same dataset")
        with ExitStack() as stack, ThreadPoolExecutor(threads, thread_name_prefix="treadle-decode") as pool:
            self._on_first(lambda: stack.enter_context(directory.locked()))
            if not resume:
                self._on_first(directory.check_unused)
            elif newest := self._on_first(directory.newest_checkpoint):
                self._load(newest)
            self._on_first(lambda: directory.write_config(job))
            self._on_first(lambda: directory.rewind_metrics(self._log.size))
            watcher.started(self._trainer.updates)
            throughput = Throughput()
            try:
                self._train(watcher, throughput, pool)
            except _Abandoned:
                self._save()
            except UnreadableImage as error:
                advice = f"replace it and run `{directory.resume_command}`, or delete it and start a new run"
                raise InputError(f"{error}; {advice}") from None
            return self._finish(throughput) if self._trainer.updates == job.updates else None

    def _train(self, watcher: Watcher, throughput: Throughput, pool: Executor) -> None:
        job = self._job
        validation = job.data.validation and self._reader(job.data.validation, pool)
        with closing(self._trainer.executions(self._batches(pool))) as executions:
            for execution in executions:
                updates = execution.updates
                loss = self._tally(execution)
                ends_epoch = updates % job.updates_per_epoch == 0
                throughput.add(execution.samples, ends_epoch=ends_epoch, compiled=self._trainer.compiled)
                watcher.advanced(updates, loss, throughput.images_per_second or 0)
                if updates % job.log_period == 0:
                    record = self._close_period(throughput)
                    if validation and ends_epoch:
                        with throughput.paused():
                            record |= self._validate(validation)
                    self._log = _Log(
                        size=self._on_first(partial(self._directory.append_metrics, record)), latest=record
                    )
                    watcher.logged(record)
                stopping = self._everyone.any(self._stopping)
                if stopping or (job.recipe.ckpts_per_epoch and updates % job.checkpoint_period == 0):
                    self._save()
                if stopping:
                    return

    def _batches(self, pool: Executor) -> Iterable[Any]:
        job, recipe = self._job, self._job.recipe
        remaining = range(self._trainer.updates, job.updates)
        reader = self._reader(job.data.training, pool)
        batches = TrainingBatches(reader, job.plan, remaining, recipe.seed, recipe.shuffle)
        if recipe.synthetic_data is None:
            return batches
        return SyntheticData(next(iter(reader.in_order(job.plan.micro_batch))), len(batches), recipe.synthetic_data)

    def _reader(self, images: Images, pool: Executor) -> Reader:
        recipe = self._job.recipe
        return Reader(images, self._job.data.shape, Augmentation(recipe.flip, recipe.shift, recipe.crop_area), pool)

    def _tally(self, execution: Execution) -> float:
        """Add an execution to the log period, and return its mean loss."""
        losses = execution.outfeed["loss"].double()
        by_update = losses.view(-1, self._job.plan.accumulation * self._job.plan.replicas).mean(1).tolist()
        for update, loss in enumerate(by_update, start=execution.updates - len(by_update) + 1):
            if not math.isfinite(loss):
                raise self._diverged(f"the loss became {'NaN' if math.isnan(loss) else 'infinite'}", update)
        self._log.loss_sum += sum(by_update)
        self._log.accuracy_sum += execution.outfeed["accuracy"].double().mean().item() * len(by_update)
        self._log.updates += len(by_update)
        return losses.mean().item()

    def _close_period(self, throughput: Throughput) -> Record:
        updates, log = self._trainer.updates, self._log
        return {
            "updates": updates,
            "epoch": updates / self._job.updates_per_epoch,
            "loss": log.loss_sum / log.updates,
            "training_accuracy": log.accuracy_sum / log.updates,
            "learning_rate": learning_rate(self._job, updates - 1),
            "images_per_second": throughput.images_per_second,
        }

    def _validate(self, reader: Reader) -> Record:
        size = self._job.recipe.validation_micro_batch_size or self._job.plan.micro_batch
        scores = self._trainer.evaluate(reader.in_order(size))
        if not math.isfinite(scores["loss"]):
            raise self._diverged("the validation loss became NaN or infinite", self._trainer.updates)
        # Float32 means of batches leave a count that is a hair off a whole number.
        scores["accuracy"] = round(scores["accuracy"] * scores["samples"]) / scores["samples"]
        return {f"validation_{name}": value for name, value in scores.items()}

    def _save(self) -> None:
        self._check_weights()
        extra = {"data": self._job.data.fingerprint(), "log": asdict(self._log)}
        self._trainer.save(self._directory.checkpoint(self._trainer.updates), extra=extra)

    def _load(self, checkpoint: Path) -> None:
        extra = self._trainer.load(checkpoint)
        if extra["data"] != self._job.data.fingerprint():
            raise InputError(f"the training images are no longer those of the run in {self._directory.path}")
        self._log = _Log(**extra["log"])

    def _check_weights(self) -> None:
        """The update that ruins the weights still has a finite loss, and must not be saved as good."""
        if not classifier.is_finite(self.model):
            raise self._diverged("the weights became NaN or infinite", self._trainer.updates)

    def _diverged(self, what: str, update: int) -> FloatingPointError:
        newest = self._directory.newest_checkpoint()
        kept = f"the last good checkpoint is {newest}" if newest else "no checkpoint had been saved"
        return FloatingPointError(f"{what} at update {update}; {kept}; start a new run with a lower --learning-rate")

    def _finish(self, throughput: Throughput) -> Record:
        job, latest = self._job, self._log.latest
        self._check_weights()
        self._on_first(lambda: classifier.save_model(job, self.model, self._directory.model))
        summary = {
            "validation_accuracy": latest.get("validation_accuracy"),
            "validation_loss": latest.get("validation_loss"),
            "validation_samples": latest.get("validation_samples", 0),
            "training_samples": len(job.data.training),
            "updates": job.updates,
            "epochs": job.recipe.num_epochs,
            "global_batch_size": job.plan.global_batch,
            "images_per_second": throughput.images_per_second or latest["images_per_second"],
            "model_name": job.recipe.model_name,
            "input_shape": job.data.shape,
            "device": hardware.default_device().type,
            "processes": self._everyone.size,
            "precision": job.plan.precision,
            "compiled": self._trainer.compiled,
            "classes": len(job.data.class_names),
            "class_names": job.data.class_names,
        }
        self._on_first(lambda: self._directory.write_summary(summary))
        return summary
