"""Carries out a job: trains on the engine, and logs, validates and saves between executions."""

import errno
import logging
import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

from treadle.engine import cluster, hardware
from treadle.engine.checkpoint import DamagedCheckpoint
from treadle.engine.infeed import SyntheticData
from treadle.engine.trainer import Execution
from treadle.errors import InputError
from treadle.version import __version__
from treadle.vision import classifier, pacing, report, stored, trackers
from treadle.vision.averaging import Average
from treadle.vision.data.augment import Augmentation
from treadle.vision.data.decode import UnreadableImage
from treadle.vision.data.decoders import Decoders
from treadle.vision.data.loader import TrainingBatches, training_reader
from treadle.vision.data.on_device import OnDevice
from treadle.vision.data.reader import Reader
from treadle.vision.history import History, Record
from treadle.vision.job import Job
from treadle.vision.networks import origins
from treadle.vision.run_directory import RunDirectory
from treadle.vision.schedule import learning_rate
from treadle.vision.scores import Scores
from treadle.vision.throughput import Throughput

log = logging.getLogger("treadle")
_NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class Watcher(Protocol):
    def started(self, updates: int) -> None: ...
    def advanced(self, updates: int, loss: float, images_per_second: float) -> None: ...
    def logged(self, record: Record) -> None: ...


class _Abandoned(BaseException):
    """Unwinds a compilation that nobody is waiting for."""


class Training:
    """Building it checks the model against the data, and writes nothing. Only the first process has the directory."""

    def __init__(self, job: Job, directory: RunDirectory) -> None:
        self.network = origins.build(job)
        self.job = job = replace(job, data=replace(job.data, shape=self.network.card.shape))
        self._directory = directory
        self._everyone = cluster.world()
        self._on_first = self._everyone.from_first
        self._trainer = classifier.build_trainer(job, self.network)
        self._average = Average(self.network.program, job.recipe.weight_averaging)
        self._threads, self._cache_bytes = Decoders(job.recipe.pipeline_num_parallel), job.recipe.cache_mib << 20
        view, held_out = self.network.card.view, job.data.validation
        self._validation = Reader(held_out, view, self._threads, self._cache_bytes) if held_out else None
        self._history = History()
        self._scores: Scores | None = None
        self._stopping = False
        if (folder := job.recipe.checkpoint_input_dir) and folder != job.recipe.checkpoint_output_dir:
            self._on_first(lambda: stored.find(folder))  # An empty one is refused before training, not after.

    def stop(self) -> None:
        """Have `run` save a checkpoint and return after this update. Meant for a signal handler."""
        self._stopping = True
        self._trainer.end_execution()
        # Compiling takes minutes, and the update has changed nothing yet. But other processes would be left waiting.
        if self._trainer.compiling and self._everyone.size == 1:
            raise _Abandoned

    def compile(self) -> bool:
        """Run one update, which fills the compiler's cache. Return whether it was compiled."""
        with self._threads:
            self._trainer.run(self._batches(range(1)))
        return self._trainer.compiled

    def run(self, watcher: Watcher, *, resume: bool) -> Record | None:
        """Train to the end and return the summary, or return None if stopped before.

        Raises:
            FloatingPointError: The loss or the weights stopped being finite.
        """
        job, directory = self.job, self._directory
        if len(set(self._everyone.gather(job.data.fingerprint()))) > 1:
            raise InputError("the processes have found different images; every host needs the same dataset")
        with ExitStack() as stack, self._threads:
            self._on_first(lambda: stack.enter_context(directory.opened(job, resume=resume)))
            stack.enter_context(self._advising())
            if resume:
                self._resume()
            self._on_first(lambda: directory.write_config(job))
            self._on_first(lambda: directory.rewind_metrics(self._history.size))
            watcher.started(self._trainer.updates)
            if job.recipe.mlperf_logging and self._trainer.updates < job.updates:
                self._warm_up()
            others: list[trackers.Tracker] = []
            opening = trackers.opened(job, directory.path, self._trainer.updates)
            self._on_first(lambda: others.extend(stack.enter_context(opening)))
            throughput = Throughput()
            try:
                self._train(watcher, others, throughput)
            except _Abandoned:
                self._save()
            return self._finish(others, throughput) if self._trainer.updates == job.updates else None

    def _train(self, watcher: Watcher, others: list[trackers.Tracker], throughput: Throughput) -> None:
        job, trainer, history = self.job, self._trainer, self._history
        start = time.perf_counter() - history.seconds
        with closing(pacing.executions(trainer, self._batches(range(trainer.updates, job.updates)))) as executions:
            for execution in executions:
                updates, loss = execution.updates, self._tally(execution)
                self._average.update(updates)
                before, history.seconds = history.seconds, time.perf_counter() - start
                if trainer.compiled and history.compile_seconds is None:
                    history.compile_seconds = history.seconds - before
                ends_epoch = updates % job.updates_per_epoch == 0
                throughput.add(execution.samples, ends_epoch=ends_epoch, compiled=trainer.compiled)
                watcher.advanced(updates, loss, throughput.images_per_second or 0)
                if updates % job.log_period == 0:
                    record = self._close_period(throughput, validates=ends_epoch)
                    watcher.logged(record)
                    for tracker in others:
                        tracker.logged(record)
                stopping = self._everyone.any(self._stopping)
                is_best = history.best.get("updates") == updates and updates >= job.first_checkpoint
                if stopping or job.checkpoint_due(updates) or (is_best and job.recipe.ckpts_per_epoch):
                    self._save()
                if stopping:
                    return

    def _batches(self, updates: range) -> Iterable[Any]:
        job, recipe = self.job, self.job.recipe
        augmentation = Augmentation(**recipe.model_dump(include=set(Augmentation.__annotations__)))
        shuffle = recipe.shuffle and not recipe.deterministic
        view = self.network.card.view
        reader = training_reader(job.data.training, view, augmentation, self._threads, self._cache_bytes)
        batches = TrainingBatches(reader, augmentation, job.plan, updates, recipe.seed, shuffle)
        if recipe.synthetic_data is not None and updates:
            return SyntheticData(next(iter(replace(batches, updates=range(1)))), len(batches), recipe.synthetic_data)
        return replace(batches, on_device=OnDevice(hardware.default_device())) if recipe.augment_on_device else batches

    def _warm_up(self) -> None:
        """Compile by running an update, and take it back."""
        with tempfile.TemporaryDirectory() as scratch:
            self._trainer.save(scratch)
            self._trainer.run(self._batches(range(1)))
            self._trainer.load(scratch)

    def _tally(self, execution: Execution) -> float:
        """Add an execution to the log period, and return its mean loss."""
        history, parts = self._history, self.job.plan.accumulation * self.job.plan.replicas
        losses, accuracies = (execution.outfeed[name].reshape(-1, parts).tolist() for name in ("loss", "accuracy"))
        # Update by update, so that the rounding does not depend on where executions end.
        for update, row in enumerate(losses, start=execution.updates - len(losses) + 1):
            if not math.isfinite(loss := sum(row) / parts):
                raise self._diverged(f"the loss became {'NaN' if math.isnan(loss) else 'infinite'}", update)
            history.loss_sum += loss
        for row in accuracies:
            history.accuracy_sum += sum(row) / parts
        history.updates += len(losses)
        return sum(map(sum, losses)) / (parts * len(losses))

    def _close_period(self, throughput: Throughput, *, validates: bool) -> Record:
        job, updates, history = self.job, self._trainer.updates, self._history
        record = {"updates": updates, "epoch": updates / job.updates_per_epoch, **history.means()}
        record |= {"learning_rate": learning_rate(job, updates - 1), "images_per_second": throughput.images_per_second}
        record |= {"seconds": history.seconds, "peak_memory_mib": hardware.peak_host_memory() >> 20}
        if job.plan.loss_scale is not None:
            record["loss_scale"] = self._trainer.loss_scale
        with throughput.paused(), ExitStack() as stack:
            if self._validation and validates:
                stack.enter_context(self._average.applied())
                record |= self._validate(self._validation)
            history.close_period(record, job.recipe.target_accuracy)
            if history.best is record:
                self._on_first(lambda: self.network.save(self._directory.model(self.network.suffix, best=True)))
        history.size = self._on_first(lambda: self._directory.append_metrics(record))
        return record

    def _validate(self, reader: Reader) -> Record:
        size = self.job.recipe.validation_micro_batch_size or self.job.plan.micro_batch
        self._scores = Scores.of(self._trainer.predict, reader, size, self._everyone.size * self.job.plan.replicas)
        if not math.isfinite((scores := self._scores.summary())["loss"]):
            raise self._diverged("the validation loss became NaN or infinite", self._trainer.updates)
        return {f"validation_{name}": value for name, value in scores.items()}

    def _save(self) -> None:
        self._check_weights()
        updates, history, keep = self._trainer.updates, self._history, self.job.recipe.keep_checkpoints
        extra = {"data": self.job.data.fingerprint(), "history": asdict(history), "average": self._average.tensors}
        self._trainer.save(self._directory.checkpoint(updates), extra=extra)
        if keep:
            self._on_first(lambda: self._directory.prune(updates, keep, history.best.get("updates")))

    def _resume(self) -> None:
        checkpoints = self._on_first(self._directory.checkpoints)
        while checkpoints:
            try:
                extra = self._trainer.load(checkpoints.pop())
            except DamagedCheckpoint as error:
                log.warning("%s; going on from %s", error, checkpoints[-1].name if checkpoints else "the start")
                continue
            if extra["data"] != self.job.data.fingerprint():
                raise InputError(f"the training images are no longer those of the run in {self._directory.path}")
            self._history, self._average.tensors = History(**extra["history"]), extra["average"]
            return

    def _check_weights(self) -> None:
        """The update that ruins the weights still has a finite loss, and must not be saved as good."""
        if not classifier.is_finite(self.network):
            raise self._diverged("the weights became NaN or infinite", self._trainer.updates)

    def _diverged(self, what: str, update: int) -> FloatingPointError:
        newest = self._directory.newest_checkpoint()
        kept = f"the last good checkpoint is {newest}" if newest else "no checkpoint had been saved"
        return FloatingPointError(f"{what} at update {update}; {kept}; start a new run with a lower --learning-rate")

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Add the way out to the errors that a run can go on from."""
        resume = self._directory.resume_command
        try:
            yield
        except UnreadableImage as error:
            advice = f"replace it and run `{resume}`, or start a new run with --skip-unreadable"
            raise InputError(f"{error}; {advice}") from None
        except OSError as error:
            if error.errno not in _NO_SPACE:
                raise
            newest = self._directory.newest_checkpoint()
            advice = f"{newest} is whole; make room and run `{resume}`" if newest else "make room and start again"
            raise OSError(f"the disk is full ({error.strerror}); {advice}") from None

    def _finish(self, others: list[trackers.Tracker], throughput: Throughput) -> Record:
        job, directory, network = self.job, self._directory, self.network
        self._check_weights()
        with self._average.applied():
            self._on_first(lambda: network.save(directory.model(network.suffix)))
            summary = self._summary(throughput)
            page = report.Page(network.card, summary, self._scores, self._validation)
            self._on_first(
                lambda: page.write(directory.report, directory.path.name, directory.read_metrics(), job.recipe)
            )
        if (folder := job.recipe.checkpoint_input_dir) and self._validation:
            summary["checkpoints"] = self._validate_stored(folder, self._validation)
        for tracker in others:
            tracker.finished(summary)
        self._on_first(lambda: directory.write_summary(summary))
        if job.recipe.clean_dir:
            self._on_first(lambda: directory.prune(job.updates, 0, None))
        return summary

    def _validate_stored(self, folder: Path, reader: Reader) -> dict[str, Record]:
        results = {}
        for path in self._on_first(lambda: stored.find(folder)):
            stored.load(path, self.network)
            results[path.name] = self._validate(reader)
            log.info("%s  validation %.1f%%", path, 100 * results[path.name]["validation_accuracy"])
        return results

    def _summary(self, throughput: Throughput) -> Record:
        job, latest = self.job, self._history.latest
        if self._validation and self._scores is None:  # The run has not trained, or has resumed at its end.
            latest = latest | self._validate(self._validation)
        return {
            **{
                f"validation_{name}": latest.get(f"validation_{name}") for name in ("accuracy", "top5_accuracy", "loss")
            },
            "validation_samples": latest.get("validation_samples", 0),
            "training_samples": len(job.data.training),
            "skipped_images": len(job.data.skipped),
            "updates": job.updates,
            "skipped_updates": self._trainer.skipped_updates,
            "epochs": job.updates // job.updates_per_epoch,
            "global_batch_size": job.plan.global_batch,
            "images_per_second": throughput.images_per_second or latest.get("images_per_second"),
            **self._history.summary(job.recipe),
            "model_name": self.network.card.model_name,
            "model_file": self._directory.model(self.network.suffix).name,
            "input_shape": job.data.shape,
            "device": hardware.default_device().type,
            "processes": self._everyone.size,
            "precision": job.plan.precision,
            "compiled": self._trainer.compiled,
            "classes": len(job.data.class_names),
            "class_names": job.data.class_names,
            "data_fingerprint": job.data.fingerprint(),
            "treadle_version": __version__,
        }
