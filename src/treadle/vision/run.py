"""Runs a job in its run directory: trains (with or without a linear probe), then writes the model and the report."""

import logging
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from treadle import files
from treadle.engine import hardware
from treadle.engine.distributed import world_group
from treadle.engine.fitting import Diverged
from treadle.engine.sharding import check_shared
from treadle.errors import InputError
from treadle.vision import provenance
from treadle.vision.audit import in_run
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.decode import UnreadableImage
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.manifest import Manifest
from treadle.vision.data.splits.split import TEST, VALIDATION
from treadle.vision.distillation import preparation
from treadle.vision.job import Job
from treadle.vision.networks import checkpoint_weights, heat_maps, loading
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import Network
from treadle.vision.reporting import report
from treadle.vision.reporting.summary import main_keys, score_summary, training_summary
from treadle.vision.run_files import trackers
from treadle.vision.run_files.directory import FoldOutputs, RunDirectory
from treadle.vision.scoring.records import Record, scores_in
from treadle.vision.scoring.scores import ScoredSet
from treadle.vision.training import calibrate
from treadle.vision.training.epochs import EpochLoop, Loaders, ProgressListener
from treadle.vision.transfer import resize_modes, time_budget
from treadle.vision.transfer.phases import HeldOut, Phases, Stopped

log = logging.getLogger("treadle")


class Run:
    """One training run. The constructor checks the model against the data, and writes nothing.

    Args:
        started: The `time.time()` from which the summary's `seconds_to_first_model` is measured.
        manifest: The saved manifest, when resuming.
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
        self._world = world_group()
        self._on_rank_zero = self._world.from_rank_zero
        self._decoders = DecodePool(job.recipe.pipeline_num_parallel)
        if job.has_probe and network.linear_head() is None:
            raise InputError(f"{network.card.model_name} does not end in a linear layer; leave out --linear-probe")
        self._cards = resize_modes.candidates(job, network) if job.has_probe else [network.card]
        network.card = self._cards[0]
        self._shape, self._checks = [*network.card.shape], not manifest or manifest.checks
        self._has_manifest = manifest is not None
        if manifest:
            preparation.check_unchanged(job, manifest, directory.path)
        if manifest and manifest.input_shape not in (None, self._shape):
            before, now = ("x".join(map(str, shape or ())) for shape in (manifest.input_shape, self._shape))
            raise InputError(f"the run in {directory.path} has inputs of {before}; it cannot resume with {now}")
        self.job = job = replace(job, data=replace(job.data, shape=network.card.shape))
        self._loop = EpochLoop(job, network, directory, self._decoders)
        if job.has_probe and job.plan.stage_count > 1:  # Refuse an unsplittable model now, not after the probe.
            self._loop.outputs(self._reader(job.data.training.select(np.arange(1))))
        if (folder := job.recipe.checkpoint_input_dir) and folder != job.recipe.checkpoint_output_dir:
            # Refuse an empty folder, or checkpoints that have seen every image, now and not after training.
            self._on_rank_zero(lambda: checkpoint_weights.find(folder))
            self._images_unseen_by(folder)

    def stop(self) -> None:
        """Make `run` save its progress and return soon. Safe to call from a signal handler."""
        self._loop.stop()

    def compile(self) -> bool:
        """Run one update, which fills the compiler's cache. Return whether it was compiled."""
        with self._decoders:
            self._loop.trainer.run(self._loop.image_loaders(self.job.data.training, None).batches(range(1)))
        return self._loop.trainer.compiled

    def run(self, listener: ProgressListener, *, resume: bool) -> Record | None:
        """Train to the end and return the summary, or return None if stopped early.

        Raises:
            FloatingPointError: The loss or the weights stopped being finite.
        """
        job = self.job
        if len(set(self._world.all_gather(job.data.fingerprint()))) > 1:
            raise InputError("the processes have found different images; every host needs the same dataset")
        with ExitStack() as stack, self._decoders:
            self._on_rank_zero(lambda: stack.enter_context(self._directory.opened(job, resume=resume)))
            if job.plan.shard != "none":
                check_shared(self._directory.path, self._world)
            stack.enter_context(self._errors_with_advice())
            self._on_rank_zero(lambda: self._write_start_files(resume=resume))
            try:
                return (self._train_with_probe if job.has_probe else self._train_without_probe)(listener, stack, resume)
            except Stopped:
                return None

    def _write_start_files(self, *, resume: bool) -> None:
        """Write config.yaml, the manifest and a copy of the starting weights."""
        job, directory = self.job, self._directory
        # A new run writes config.yaml first, so that it can resume after a crash. A resume writes it last, because
        # until the manifest exists, only the old config.yaml shows that a run has format 1.
        if not resume:
            directory.write_config(job)
        start = job.start_copy or loading.copy_starting_weights(job, directory.start_dir)
        if start and not (job.start_copy or self._has_manifest):
            provenance.check_unchanged(start, job.inherited, directory)
        manifest = replace(
            Manifest.from_split(job.split, job.inherited, job.recipe.to_options()),
            input_shape=self._shape,
            checks=self._checks,
            source_digests=job.source_digests,
            processes=self._world.size,
            start=str(start.relative_to(directory.path)) if start else None,
        )
        directory.write_manifest(job, manifest)
        if resume:
            directory.write_config(job)

    def _train_without_probe(self, listener: ProgressListener, stack: ExitStack, resume: bool) -> Record | None:
        job, loop, network, directory = self.job, self._loop, self.network, self._directory
        loaders = loop.image_loaders(job.data.training, job.data.sets.get(job.monitored_set))
        if resume:
            loop.resume()
        listener.on_start(loop.trainer.updates)
        trained = np.append(job.data.training.digests, job.inherited.head)
        lineage = job.inherited
        if job.updates:
            lineage = lineage.extended(backbone=trained, backbone_groups=lineage.head_groups)
        self._begin_epochs(loaders, stack)
        if not loop.run(loaders, listener, lambda: self._save(lineage, directory.model(network.suffix, best=True))):
            return None
        with loop.ema.applied():
            loop.update_thresholds()
            calibrates = job.updates and job.recipe.synthetic_data is None
            if calibrates:
                network.card = self._on_rank_zero(self._calibrated_card)
            self._save_model(lineage)
            if calibrates:
                self._on_rank_zero(self._calibrate_best_model)
            scored, name = [], job.monitored_set
            if loaders.validation:
                # There are no scores yet if the run has not trained, or has resumed at its end.
                if loop.last_scores is None or network.card.temperature != 1:
                    loop.validate(loaders.validation)
                assert loop.last_scores
                scored.append(ScoredSet(name, job.data.location(name), loop.last_scores, loaders.validation))
            scored += self._score_test_set() if name != "test" else []
            return self._finish(scored, {})

    def _calibrated_card(self) -> ModelCard:
        """Run the whole model in this process. Sharding or a pipeline may have left some of its weights on the host."""
        precision = self.job.plan.precision
        self.network.program.place(hardware.device_for(precision), hardware.dtypes(precision).weights)
        return calibrate.from_images(self.job, self.network, self._decoders)

    def _calibrate_best_model(self) -> None:
        """The best epoch's model was saved during training, when calibrating each one would have cost too much."""
        if not (path := self._directory.model(self.network.suffix, best=True)).exists():
            return
        if self._loop.state.best.get("updates") == self._loop.trainer.updates:
            self.network.save(path)
            return
        best = loading.load(path, trust=True)
        best.program.place(hardware.default_device(), torch.float32)
        best.card = calibrate.from_images(self.job, best, self._decoders)
        best.save(path)

    def _train_with_probe(self, listener: ProgressListener, stack: ExitStack, resume: bool) -> Record | None:
        job, loop, network, directory = self.job, self._loop, self.network, self._directory
        start, tuning_started = time.perf_counter(), False
        listener.on_start(0)
        has_model = self._on_rank_zero(directory.model(network.suffix).exists)
        has_checkpoint = bool(self._on_rank_zero(directory.checkpoints))
        if not resume:
            self._on_rank_zero(lambda: time_budget.log_estimate(job, network, self._cards))
        phases = Phases(job, network, self._cards, self._decoders, listener, self._save_model, lambda: loop.stopping)
        phases.fit_first_model(save=not has_model)
        probe_scores = phases.fit_probe(save=not (has_model and has_checkpoint))
        description = self._describe_folds(all_folds=True) if job.cross_validates else job.data.location("validation")
        log.info("linear probe%s", f"  {self._format_score(probe_scores, description)}" if probe_scores else " fitted")
        description = self._describe_folds(all_folds=False) if job.cross_validates else description
        seconds = time.perf_counter() - start

        def train(loaders: Loaders, on_best: Callable[[], None]) -> bool:
            nonlocal tuning_started
            if resume:
                loop.resume()
            if loop.trainer.updates:
                log.info("fine-tuning resumes after update %d", loop.trainer.updates)
            elif baseline := loop.state.baseline:
                log.info("fine-tuning must beat the probe's %s", self._format_score(baseline, description))
            tuning_started = True
            self._begin_epochs(loaders, stack)
            return loop.run(loaders, listener, on_best)

        if probe_scores:
            loop.state.check_target(probe_scores | {"epoch": 0, "seconds": seconds}, job.recipe.target_accuracy)
        if not phases.fine_tune(loop, train):
            return None
        if not tuning_started:
            self._begin_epochs(None, stack)
        phases.calibrate()
        self._save_model(phases.lineage)
        scored = [self._scored("validation", description, phases.held_out)] if phases.held_out else []
        if folds := phases.cross_validation:
            scored.append(self._scored("cross_validation", self._describe_folds(all_folds=True), folds))
            if phases.held_out is folds:
                scored[0] = replace(scored[1], name="validation")
        if job.cross_validates and (held := phases.held_out):
            stored = FoldOutputs(held.images.digests, held.outputs.numpy(), held.thresholds)
            self._on_rank_zero(lambda: directory.write_fold_outputs(stored))
        probe = {key: probe_scores and probe_scores[key] for key in main_keys(network.task, loop.metric)}
        extra = {
            "fine_tuned": phases.tuned,
            "folds": job.recipe.folds if folds else None,
            **{f"probe_{key}": value for key, value in probe.items()},
            "time_to_train": seconds + loop.state.seconds,
        }
        if not phases.tuned:
            extra |= {f"best_{key}": value for key, value in probe.items()} | {"best_epoch": probe_scores and 0}
        judged = [(x.images, x.outputs) for x in (phases.out_of_fold, phases.held_out) if x]
        return self._finish(scored + self._score_test_set(), extra, judged)

    def _reader(self, images: ImageSet) -> ImageReader:
        return ImageReader(images, self.network.card.preprocessing, self._decoders)

    def _describe_folds(self, *, all_folds: bool) -> str:
        folds, place = self.job.recipe.folds, self.job.data.location("train")
        return f"{place}, by {folds}-fold cross-validation" if all_folds else f"the first of {folds} folds of {place}"

    def _scored(self, name: str, place: str, held_out: HeldOut) -> ScoredSet:
        return ScoredSet(name, place, held_out.scores(self.network.card), self._reader(held_out.images))

    def _format_score(self, record: Record, place: str) -> str:
        score = self._loop.metric.describe(scores_in(record))
        return f"{score} on {record['validation_samples']:,} images of {place}"

    def _score_test_set(self) -> list[ScoredSet]:
        """Score the test set, if there is one. The model is saved by now, so a bad image loses only this score."""
        if (images := self.job.data.test) is None:
            return []
        reader = self._reader(images)
        try:
            return [ScoredSet("test", self.job.data.location("test"), self._loop.score(reader), reader)]
        except UnreadableImage as error:
            if self._world.size > 1:  # Carrying on would hang the other ranks, which wait for this rank's outputs.
                raise
            argv = "treadle", "evaluate", str(self._directory.path.absolute()), "--split", "test", "--skip-unreadable"
            log.warning("the test set is not scored, since %s; run `%s`", error, shlex.join(argv))
            return []

    def _begin_epochs(self, loaders: Loaders | None, stack: ExitStack) -> None:
        """Truncate metrics.jsonl to the resumed update, compile ahead for MLPerf timing, and open the trackers."""
        job, loop = self.job, self._loop
        self._on_rank_zero(lambda: self._directory.metrics.rewind(loop.state.size))
        if loaders and job.recipe.mlperf_logging and not loop.finished:
            loop.warm_up(loaders)
        opening = trackers.opened(job, self._directory.path, loop.trainer.updates)
        self._on_rank_zero(lambda: loop.loggers.extend(stack.enter_context(opening)))

    def _save_model(self, lineage: Lineage) -> None:
        self._save(lineage, self._directory.model(self.network.suffix))
        seconds = time.time() - self._started
        if self._on_rank_zero(lambda: self._directory.record_first_model(seconds)) and self.job.has_probe:
            log.info("first model saved after %.0f s; `treadle predict` can use this run now", seconds)

    def _save(self, lineage: Lineage, path: Path) -> None:
        held = np.append(self.job.split.digests(VALIDATION), self.job.split.digests(TEST))
        lineage = lineage.extended(held_out=held).with_groups(self.job.split.source)
        self._on_rank_zero(lambda: self.network.save_with(lineage, path))

    @contextmanager
    def _errors_with_advice(self) -> Iterator[None]:
        """Re-raise errors from an unreadable image, divergence or a full disk with advice on how to continue."""
        resume = self._directory.resume_command
        try:
            yield
        except UnreadableImage as error:
            for images in self.job.data.sets.values() if self._directory.path.exists() else ():
                self._directory.record_damaged(images.digests[[name == error.name for name in images.names()]])
            advice = f"replace it and run `{resume}`, or start a new run with --skip-unreadable"
            raise InputError(f"{error}; {advice}") from None
        except Diverged as error:
            newest = self._directory.newest_checkpoint()
            kept = f"the last good checkpoint is {newest}" if newest else "no checkpoint had been saved"
            raise FloatingPointError(f"{error}; {kept}; start a new run with a lower --learning-rate") from None
        except OSError as error:
            if error.errno not in files.NO_SPACE:
                raise
            newest, begun = self._directory.newest_checkpoint(), self._directory.config_file.exists()
            advice = f"make room and run `{resume}`" if begun else "make room and start again"
            intact = f"{newest} is intact; " if newest else ""
            raise OSError(f"the disk is full ({error.strerror}); {intact}{advice}") from None

    def _finish(self, scored: Sequence[ScoredSet], extra: Record, judged: in_run.Judged = ()) -> Record:
        job, directory, network = self.job, self._directory, self.network
        scored = sorted(scored, key=lambda each: each.name != job.reported_set)
        summary = score_summary(scored, network.task) | training_summary(job, self._loop, network.card) | extra
        summary["seconds_to_first_model"] = self._on_rank_zero(directory.seconds_to_first_model)
        if job.recipe.validation and not scored:
            summary["warning"] = "no image could be held out, so the model has no score; add new images"
        summary["model_file"] = directory.model(network.suffix).name
        page = report.Page(self.network.card, summary, scored, job.monitored_set, self._loop.metric)
        page = replace(page, audit=self._on_rank_zero(lambda: in_run.section(job, network.task, judged)))
        page, title = replace(page, heat_maps=partial(heat_maps.compute, network)), directory.path.name
        self._on_rank_zero(lambda: page.write(directory.report, title, directory.metrics.read(), job.recipe))
        if (folder := job.recipe.checkpoint_input_dir) and (images := self._images_unseen_by(folder)):
            summary["checkpoints"] = self._validate_checkpoints(folder, images)
        self._on_rank_zero(lambda: directory.write_summary(summary))
        self._on_rank_zero(lambda: directory.clean(job))
        for logger in self._loop.loggers:
            logger.on_finish(summary)
        return summary

    def _images_unseen_by(self, folder: Path) -> ImageSet | None:
        """Return the held-out images that `folder`'s run did not train on. Format 1 checkpoints do not record that."""
        job, images = self.job, self.job.data.validation or self.job.data.test
        run = next((r for r in map(RunDirectory, (folder, *folder.parents[:2])) if r.config_file.exists()), None)
        lineage = self._on_rank_zero(lambda: provenance.run_lineage(run, job.split.source) if run else None)
        if images is None or lineage is None:
            return images
        if (seen := lineage.with_groups(job.split.source).covers(images)).all():
            raise InputError(f"the checkpoints in {folder} were trained on all the images to score them on")
        return images.select(~seen)

    def _validate_checkpoints(self, folder: Path, images: ImageSet) -> dict[str, Record]:
        results, self.network.card = {}, self.network.card.uncalibrated()
        place = self.job.data.location("validation" if self.job.data.validation else "test")
        for path in self._on_rank_zero(lambda: checkpoint_weights.find(folder)):
            lineage = Lineage(checkpoint_weights.load(path, self.network)).with_groups(self.job.split.source)
            if not (unseen := images.select(~lineage.covers(images))):
                log.warning("%s is not scored, since it was trained on all the images of %s", path, place)
                continue
            self._loop.tune_thresholds()
            results[path.name] = self._loop.validate(self._reader(unseen))
            log.info("%s  %s", path, self._format_score(results[path.name], place))
        return results
