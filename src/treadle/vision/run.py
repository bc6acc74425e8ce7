"""Carries out a job in its run directory, from the first phase to the model, the report and the summary."""

import logging
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle import files
from treadle.engine.distributed import world_group
from treadle.errors import InputError
from treadle.vision import ancestry
from treadle.vision.data.dataset import Images
from treadle.vision.data.loading.decode import UnreadableImage
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.data.loading.reader import Reader
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.manifest import Manifest
from treadle.vision.data.splits.split import TEST, VALIDATION
from treadle.vision.job import Job
from treadle.vision.networks import checkpoint_weights, loading
from treadle.vision.networks.network import Network
from treadle.vision.reporting import report
from treadle.vision.reporting.summary import of_scores, of_training
from treadle.vision.runs import trackers
from treadle.vision.runs.directory import RunDirectory
from treadle.vision.runs.trackers import Tracker
from treadle.vision.scoring.records import Record, scores_in
from treadle.vision.scoring.scores import Scored
from treadle.vision.training.epochs import Feed, Training, Watcher
from treadle.vision.transfer import resize_modes, time_plan
from treadle.vision.transfer.phases import HeldOut, Phases, Stopped

log = logging.getLogger("treadle")


class Run:
    """Building it checks the model against the data, and writes nothing.

    Args:
        started: The time that `seconds_to_first_model` counts from.
        manifest: Of the run that is resumed.
    """

    def __init__(
        self,
        job: Job,
        directory: RunDirectory,
        network: Network | None = None,
        started: float = 0,
        manifest: Manifest | None = None,
    ) -> None:
        self.network = network = network or loading.build(job)
        self._directory, self._started = directory, started or time.time()
        self._everyone = world_group()
        self._on_first = self._everyone.from_rank_zero
        self._threads = Decoders(job.recipe.pipeline_num_parallel)
        if job.phased and network.linear() is None:
            raise InputError(f"{network.card.model_name} does not end in a linear layer; leave out --linear-probe")
        self._cards = resize_modes.candidates(job, network) if job.phased else [network.card]
        network.card = self._cards[0]
        self._shape, self._checks = [*network.card.shape], not manifest or manifest.checks
        self._resumes = manifest is not None
        if manifest and manifest.input_shape not in (None, self._shape):
            before, now = ("x".join(map(str, shape or ())) for shape in (manifest.input_shape, self._shape))
            raise InputError(f"the run in {directory.path} has inputs of {before}; it cannot resume with {now}")
        self.job = job = replace(job, data=replace(job.data, shape=network.card.shape))
        self._training = Training(job, network, directory, self._threads)
        if job.phased and job.plan.stage_count > 1:  # A model that cannot be split is refused now, not after the probe.
            self._training.outputs(Reader(job.data.training.select(np.arange(1)), network.card.view, self._threads))
        if (folder := job.recipe.checkpoint_input_dir) and folder != job.recipe.checkpoint_output_dir:
            self._on_first(
                lambda: checkpoint_weights.find(folder)
            )  # An empty one is refused before training, not after.
            self._unseen_by(folder)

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
        if len(set(self._everyone.all_gather(job.data.fingerprint()))) > 1:
            raise InputError("the processes have found different images; every host needs the same dataset")
        with ExitStack() as stack, self._threads:
            self._on_first(lambda: stack.enter_context(self._directory.opened(job, resume=resume)))
            stack.enter_context(self._advising())
            self._on_first(lambda: self._write_beginning(resume=resume))
            try:
                return (self._in_phases if job.phased else self._in_one_phase)(watcher, stack, resume)
            except Stopped:
                return None

    def _write_beginning(self, *, resume: bool) -> None:
        """A new run can resume once it has its recipe. A run of format 1 is known by its recipe, so that goes last."""
        job, directory = self.job, self._directory
        if not resume:
            directory.write_config(job)
        start = job.start or loading.copy_start(job, directory.start)
        if start and not (job.start or self._resumes):
            ancestry.check_unchanged(start, job.inherited, directory)
        manifest = replace(
            Manifest.of(job.split, job.inherited, job.recipe.to_options()),
            input_shape=self._shape,
            checks=self._checks,
            processes=self._everyone.size,
            start=str(start.relative_to(directory.path)) if start else None,
        )
        directory.write_manifest(job, manifest)
        if resume:
            directory.write_config(job)

    def _in_one_phase(self, watcher: Watcher, stack: ExitStack, resume: bool) -> Record | None:
        job, training, network, directory = self.job, self._training, self.network, self._directory
        feed = training.pixel_feed(job.data.training, job.data.sets.get(job.monitored))
        if resume:
            training.resume()
        watcher.started(training.trainer.updates)
        trained = np.append(job.data.training.digests, job.inherited.head)
        lineage = job.inherited.after(backbone=trained) if job.updates else job.inherited
        others = self._begin_epochs(feed, stack)
        if not training.run(
            feed, watcher, others, lambda: self._save(lineage, directory.model(network.suffix, best=True))
        ):
            return None
        with training.average.applied():
            self._publish(lineage)
            scored = []
            if feed.validation:
                if training.scores is None:  # The run has not trained, or has resumed at its end.
                    training.validate(feed.validation)
                assert training.scores
                scored.append(Scored(job.monitored, job.data.place(job.monitored), training.scores, feed.validation))
            scored += self._test() if job.monitored != "test" else []
        return self._finish(others, scored, {})

    def _in_phases(self, watcher: Watcher, stack: ExitStack, resume: bool) -> Record | None:
        job, training, network, directory = self.job, self._training, self.network, self._directory
        start, others, opened = time.perf_counter(), list[Tracker](), list[Feed]()
        watcher.started(0)
        has_model, has_tuned = self._on_first(
            lambda: (directory.model(network.suffix).exists(), bool(directory.checkpoints()))
        )
        if not resume:
            self._on_first(lambda: time_plan.announce(job, network, self._cards))
        phases = Phases(job, network, self._cards, self._threads, watcher, self._publish, lambda: training.stopping)
        phases.draft(publishes=not has_model)
        probe = phases.probe(publishes=not (has_model and has_tuned))
        place = self._folds_place(whole=True) if job.cross_validates else job.data.place("validation")
        log.info("linear probe%s", f"  {self._described(probe, place)}" if probe else " fitted")
        place = self._folds_place(whole=False) if job.cross_validates else place
        seconds = time.perf_counter() - start

        def train(feed: Feed, on_best: Callable[[], None]) -> bool:
            if resume:
                training.resume()
            if training.trainer.updates:
                log.info("fine-tuning resumes after update %d", training.trainer.updates)
            elif baseline := training.history.baseline:
                log.info("fine-tuning has to beat %s", self._described(baseline, place))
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
        scored = [self._scored("validation", place, phases.held_out)] if phases.held_out else []
        if folds := phases.cross_validation:
            scored.append(self._scored("cross_validation", self._folds_place(whole=True), folds))
            if phases.held_out is folds:
                scored[0] = replace(scored[1], name="validation")
        if job.cross_validates and (held := phases.held_out):
            self._on_first(lambda: directory.write_fold_outputs(held.images.digests, held.outputs.numpy()))
        more = {
            "fine_tuned": phases.tuned,
            "folds": job.recipe.folds if folds else None,
            "probe_validation_accuracy": probe and probe["validation_accuracy"],
            "time_to_train": seconds + training.history.seconds,
        }
        if not phases.tuned:
            more |= {"best_validation_accuracy": more["probe_validation_accuracy"], "best_epoch": probe and 0}
        return self._finish(others, scored + self._test(), more)

    def _folds_place(self, *, whole: bool) -> str:
        folds, place = self.job.recipe.folds, self.job.data.place("train")
        return f"{place}, by {folds}-fold cross-validation" if whole else f"the first of {folds} folds of {place}"

    def _scored(self, name: str, place: str, held_out: HeldOut) -> Scored:
        scores = self.network.task.scores().add(held_out.outputs, held_out.images.labels)
        return Scored(name, place, scores, Reader(held_out.images, self.network.card.view, self._threads))

    def _described(self, record: Record, place: str) -> str:
        return f"{self.network.task.headline(scores_in(record))} on {record['validation_samples']:,} images of {place}"

    def _test(self) -> list[Scored]:
        """Score the test set, if there is one. The model is saved by now, so a bad image loses only this score."""
        if (images := self.job.data.test) is None:
            return []
        reader = Reader(images, self.network.card.view, self._threads)
        try:
            return [Scored("test", self.job.data.place("test"), self._training.score(reader), reader)]
        except UnreadableImage as error:
            if self._everyone.size > 1:  # The others are waiting for this one's share.
                raise
            words = "treadle", "evaluate", str(self._directory.path.absolute()), "--split", "test", "--skip-unreadable"
            log.warning("the test set is not scored, since %s; run `%s`", error, shlex.join(words))
            return []

    def _begin_epochs(self, feed: Feed | None, stack: ExitStack) -> list[Tracker]:
        job, training, others = self.job, self._training, list[Tracker]()
        self._on_first(lambda: self._directory.rewind_metrics(training.history.size))
        if feed and job.recipe.mlperf_logging and not training.finished:
            training.warm_up(feed)
        opening = trackers.opened(job, self._directory.path, training.trainer.updates)
        self._on_first(lambda: others.extend(stack.enter_context(opening)))
        return others

    def _publish(self, lineage: Lineage) -> None:
        """Save the network as the run's model."""
        self._save(lineage, self._directory.model(self.network.suffix))
        seconds = time.time() - self._started
        if self._on_first(lambda: self._directory.note_first_model(seconds)) and self.job.phased:
            log.info("first model after %.0f s; the run can predict from now on", seconds)

    def _save(self, lineage: Lineage, path: Path) -> None:
        held = np.append(self.job.split.digests(VALIDATION), self.job.split.digests(TEST))
        self._on_first(lambda: self.network.save_with(lineage.after(held_out=held), path))

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Add the way out to the errors that a run can go on from."""
        resume = self._directory.resume_command
        try:
            yield
        except UnreadableImage as error:
            for images in self.job.data.sets.values() if self._directory.path.exists() else ():
                self._directory.note_damaged(images.digests[[name == error.name for name in images.names()]])
            advice = f"replace it and run `{resume}`, or start a new run with --skip-unreadable"
            raise InputError(f"{error}; {advice}") from None
        except OSError as error:
            if error.errno not in files.NO_SPACE:
                raise
            newest, begun = self._directory.newest_checkpoint(), self._directory.config_file.exists()
            advice = f"make room and run `{resume}`" if begun else "make room and start again"
            whole = f"{newest} is whole; " if newest else ""
            raise OSError(f"the disk is full ({error.strerror}); {whole}{advice}") from None

    def _finish(self, others: Sequence[Tracker], scored: Sequence[Scored], more: Record) -> Record:
        job, directory, network = self.job, self._directory, self.network
        scored = sorted(scored, key=lambda each: each.name != job.reported)
        summary = of_scores(scored, network.task) | of_training(job, self._training, network.card) | more
        summary["seconds_to_first_model"] = self._on_first(directory.seconds_to_first_model)
        if job.recipe.validation and not scored:
            summary["warning"] = "no image could be held out, so the model has no score; add new images"
        summary["model_file"] = directory.model(network.suffix).name
        page = report.Page(self.network.card, summary, scored, job.monitored)
        self._on_first(lambda: page.write(directory.report, directory.path.name, directory.read_metrics(), job.recipe))
        if (folder := job.recipe.checkpoint_input_dir) and (images := self._unseen_by(folder)):
            summary["checkpoints"] = self._validate_stored(folder, images)
        for tracker in others:
            tracker.finished(summary)
        self._on_first(lambda: directory.write_summary(summary))
        self._on_first(lambda: directory.clean(job))
        return summary

    def _unseen_by(self, folder: Path) -> Images | None:
        """Return the images to score a folder's checkpoints on. Those of format 1 do not say what they saw."""
        job, images = self.job, self.job.data.validation or self.job.data.test
        run = next((r for r in map(RunDirectory, (folder, *folder.parents[:2])) if r.config_file.exists()), None)
        lineage = self._on_first(lambda: ancestry.of_run(run, job.split.source) if run else None)
        if images is None or lineage is None:
            return images
        if (seen := np.isin(images.digests, lineage.seen)).all():
            raise InputError(f"the checkpoints in {folder} were trained on all the images that would score them")
        return images.select(~seen)

    def _validate_stored(self, folder: Path, images: Images) -> dict[str, Record]:
        results = {}
        place = self.job.data.place("validation" if self.job.data.validation else "test")
        for path in self._on_first(lambda: checkpoint_weights.find(folder)):
            if not (unseen := images.select(~np.isin(images.digests, checkpoint_weights.load(path, self.network)))):
                log.warning("%s is not scored, since it was trained on all the images of %s", path, place)
                continue
            results[path.name] = self._training.validate(Reader(unseen, self.network.card.view, self._threads))
            log.info("%s  %s", path, self._described(results[path.name], place))
        return results
