"""Carries out a job in its run directory, from the first phase to the model, the report and the summary."""

import errno
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.engine import cluster, hardware
from treadle.errors import InputError
from treadle.version import __version__
from treadle.vision import report, stored, trackers
from treadle.vision.data.decode import UnreadableImage
from treadle.vision.data.decoders import Decoders
from treadle.vision.data.identity import digests
from treadle.vision.data.loader import Inputs
from treadle.vision.data.reader import Reader
from treadle.vision.history import Record
from treadle.vision.job import Job
from treadle.vision.lineage import Lineage
from treadle.vision.networks import origins
from treadle.vision.networks.network import Network
from treadle.vision.run_directory import RunDirectory
from treadle.vision.scores import Scores
from treadle.vision.trackers import Tracker
from treadle.vision.train import Feed, Training, Watcher
from treadle.vision.transfer import planning, views
from treadle.vision.transfer.phases import Phases, Stopped

log = logging.getLogger("treadle")
_NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class Run:
    """Building it checks the model against the data, and writes nothing.

    Args:
        started: The time that `seconds_to_first_model` counts from.
    """

    def __init__(self, job: Job, directory: RunDirectory, network: Network | None = None, started: float = 0) -> None:
        self.network = network = network or origins.build(job)
        self._directory, self._started = directory, started or time.time()
        self._everyone = cluster.world()
        self._on_first = self._everyone.from_first
        self._threads = Decoders(job.recipe.pipeline_num_parallel)
        if job.phased and network.linear() is None:
            raise InputError(f"{network.card.model_name} does not end in a linear layer; leave out --linear-probe")
        self._cards = views.candidates(job, network) if job.phased else [network.card]
        network.card = self._cards[0]
        self._inherited = self._on_first(lambda: Lineage.of(job.recipe.earlier_model))
        self.job = job = self._without_seen(replace(job, data=replace(job.data, shape=network.card.shape)))
        self._training = Training(job, network, directory, self._threads)
        if (folder := job.recipe.checkpoint_input_dir) and folder != job.recipe.checkpoint_output_dir:
            self._on_first(lambda: stored.find(folder))  # An empty one is refused before training, not after.

    def stop(self) -> None:
        """Have `run` save what it has and return soon. Meant for a signal handler."""
        self._training.stop()

    def compile(self) -> bool:
        """Run one update, which fills the compiler's cache. Return whether it was compiled."""
        with self._threads:
            self._training.trainer.run(self._training.pixel_feed(self.job.data.training, None).batches(range(1)))
        return self._training.trainer.compiled

    def run(self, watcher: Watcher, *, resume: bool) -> Record | None:
        """Train to the end and return the summary, or return None if stopped before.

        Raises:
            FloatingPointError: The loss or the weights stopped being finite.
        """
        job = self.job
        if len(set(self._everyone.gather(job.data.fingerprint()))) > 1:
            raise InputError("the processes have found different images; every host needs the same dataset")
        with ExitStack() as stack, self._threads:
            self._on_first(lambda: stack.enter_context(self._directory.opened(job, resume=resume)))
            stack.enter_context(self._advising())
            try:
                return (self._in_phases if job.phased else self._in_one_phase)(watcher, stack, resume)
            except Stopped:
                return None

    def _in_one_phase(self, watcher: Watcher, stack: ExitStack, resume: bool) -> Record | None:
        job, training, network, directory = self.job, self._training, self.network, self._directory
        feed = training.pixel_feed(job.data.training, job.data.validation)
        if resume:
            training.resume()
        self._on_first(lambda: directory.write_config(job))
        watcher.started(training.trainer.updates)
        if len(self._inherited.fitted):
            seen = digests(job.data.training, self._threads)
            self._on_first(lambda: self._inherited.after(seen, tuned=seen).write(directory.path))
        others = self._begin_epochs(feed, stack)

        def save_best() -> None:
            self._on_first(lambda: network.save(directory.model(network.suffix, best=True)))

        if not training.run(feed, watcher, others, save_best):
            return None
        with training.average.applied():
            self._publish(None)
            if feed.validation and training.scores is None:  # The run has not trained, or has resumed at its end.
                training.validate(feed.validation)
        return self._finish(others, training.scores, feed.validation, {})

    def _in_phases(self, watcher: Watcher, stack: ExitStack, resume: bool) -> Record | None:
        job, training, network, directory = self.job, self._training, self.network, self._directory
        start, others, opened = time.perf_counter(), list[Tracker](), list[Feed]()
        self._on_first(lambda: directory.write_config(job))
        watcher.started(0)
        has_model, has_tuned = self._on_first(
            lambda: (directory.model(network.suffix).exists(), bool(directory.checkpoints()))
        )
        if not resume:
            self._on_first(lambda: planning.announce(job, network, self._cards))
        phases = Phases(
            job, network, self._cards, self._inherited, self._threads, watcher, self._publish, lambda: training.stopping
        )
        phases.draft(publishes=not has_model)
        probe = phases.probe(publishes=not (has_model and has_tuned))
        log.info("linear probe%s", f"  {self._described(probe, folds=True)}" if probe else " fitted")
        seconds = time.perf_counter() - start

        def train(feed: Feed, on_best: Callable[[], None]) -> bool:
            if resume:
                training.resume()
            if training.trainer.updates:
                log.info("fine-tuning resumes after update %d", training.trainer.updates)
            elif baseline := training.history.baseline:
                log.info("fine-tuning has to beat %s", self._described(baseline, folds=False))
            opened.append(feed)
            others.extend(self._begin_epochs(feed, stack))
            return training.run(feed, watcher, others, on_best)

        if probe:
            training.history.check_target(probe | {"epoch": 0, "seconds": seconds}, job.recipe.target_accuracy)
        if not phases.fine_tune(training, train):
            return None
        if not opened:
            others.extend(self._begin_epochs(None, stack))
        if opened or has_tuned:
            self._publish(phases.lineage)
        else:
            self._on_first(lambda: phases.lineage.write(directory.path))
        scores = reader = None
        if held_out := phases.held_out:
            scores = network.task.scores().add(held_out.outputs, held_out.images.labels)
            reader = Reader(held_out.images, network.card.view, self._threads)
        more = {
            "fine_tuned": phases.tuned,
            "folds": job.recipe.folds if job.cross_validates and held_out and not phases.tuned else None,
            "probe_validation_accuracy": probe and probe["validation_accuracy"],
            "time_to_train": seconds + training.history.seconds,
        }
        if not phases.tuned:
            more |= {"best_validation_accuracy": more["probe_validation_accuracy"], "best_epoch": probe and 0}
        return self._finish(others, scores, reader, more)

    def _described(self, record: Record, *, folds: bool) -> str:
        how = f"{self.job.recipe.folds}-fold cross-validation of" if folds and self.job.cross_validates else "held-out"
        count = f"{record['validation_samples']:,}"
        return f"{self.network.task.headline(record)} " + (
            f"by {how} {count} images" if "fold" in how else f"on {count} {how} images"
        )

    def _begin_epochs(self, feed: Feed | None, stack: ExitStack) -> list[Tracker]:
        job, training, others = self.job, self._training, list[Tracker]()
        self._on_first(lambda: self._directory.rewind_metrics(training.history.size))
        if feed and job.recipe.mlperf_logging and not training.finished:
            training.warm_up(feed)
        opening = trackers.opened(job, self._directory.path, training.trainer.updates)
        self._on_first(lambda: others.extend(stack.enter_context(opening)))
        return others

    def _publish(self, lineage: Lineage | None) -> None:
        """Save the network as the run's model. What it has seen goes first, so that a crash cannot hide any of it."""
        directory, network = self._directory, self.network

        def write() -> None:
            if lineage:
                lineage.write(directory.path)
            network.save(directory.model(network.suffix))
            if directory.note_first_model(seconds := time.time() - self._started) and lineage:
                log.info("first model after %.0f s; `treadle predict` can use the run from now on", seconds)

        self._on_first(write)

    def _without_seen(self, job: Job) -> Job:
        """Leave out the validation images that the starting weights were trained on."""
        if not (job.data.validation and len(self._inherited.fitted)):
            return job
        seen = np.isin(digests(job.data.validation, self._threads), self._inherited.fitted)
        if not seen.any():
            return job
        data = replace(job.data, validation=None if seen.all() else job.data.validation.select(~seen))
        note = f"{seen.sum():,} validation images are left out, since the starting weights were trained on them"
        return replace(job, data=data.noting(note))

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

    def _finish(self, others: Sequence[Tracker], scores: Scores | None, reader: Inputs | None, more: Record) -> Record:
        job, directory = self.job, self._directory
        summary = self._summary(scores) | more
        summary["warning"] = self.network.task.shortfall(summary, reader.images.labels) if reader else None
        page = report.Page(self.network.card, summary, scores, reader)
        self._on_first(lambda: page.write(directory.report, directory.path.name, directory.read_metrics(), job.recipe))
        if (folder := job.recipe.checkpoint_input_dir) and reader:
            summary["checkpoints"] = self._validate_stored(folder, reader)
        for tracker in others:
            tracker.finished(summary)
        self._on_first(lambda: directory.write_summary(summary))
        if job.recipe.clean_dir:
            self._on_first(lambda: directory.prune(job.updates, 0, None))
        return summary

    def _validate_stored(self, folder: Path, reader: Inputs) -> dict[str, Record]:
        results = {}
        for path in self._on_first(lambda: stored.find(folder)):
            stored.load(path, self.network)
            results[path.name] = self._training.validate(reader)
            log.info("%s  validation %.1f%%", path, 100 * results[path.name]["validation_accuracy"])
        return results

    def _summary(self, scores: Scores | None) -> Record:
        job, training, trainer = self.job, self._training, self._training.trainer
        found = scores.summary() if scores else dict.fromkeys(self.network.task.score_names) | {"samples": 0}
        return {
            **{f"validation_{name}": value for name, value in found.items()},
            "training_samples": len(job.data.training),
            "skipped_images": len(job.data.skipped),
            "updates": trainer.updates,
            "skipped_updates": trainer.skipped_updates,
            "epochs": trainer.updates // job.updates_per_epoch,
            "global_batch_size": job.plan.global_batch,
            "images_per_second": training.throughput.images_per_second
            or training.history.latest.get("images_per_second"),
            **training.history.summary(job.recipe),
            "seconds_to_first_model": self._on_first(self._directory.seconds_to_first_model),
            "model_name": self.network.card.model_name,
            "model_file": self._directory.model(self.network.suffix).name,
            "input_shape": self.network.card.shape,
            "device": hardware.default_device().type,
            "processes": self._everyone.size,
            "precision": job.plan.precision,
            "compiled": trainer.compiled,
            "classes": len(job.data.class_names),
            "class_names": job.data.class_names,
            "data_fingerprint": job.data.fingerprint(),
            "treadle_version": __version__,
        }
