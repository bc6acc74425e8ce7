"""What a run shows: a progress bar on a terminal or in a notebook, and plain lines anywhere else."""

import logging
import math
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from treadle.engine.reporting import progress_bar, say, speed_text
from treadle.errors import printable
from treadle.vision.data.dataset import WHITE_16_BIT, Dataset
from treadle.vision.job import Job
from treadle.vision.options.checks import ignored_options
from treadle.vision.run_files.directory import RunDirectory
from treadle.vision.scoring import metrics
from treadle.vision.scoring.records import Record, scores_in

if TYPE_CHECKING:
    from treadle.vision.networks.network import Network
    from treadle.vision.scoring.task import Task

_SECONDS_BETWEEN_LINES = 15
_CLASSES_SHOWN = 30


def print_outcome(summary: dict[str, Any] | None, directory: RunDirectory, task: "Task") -> None:
    if summary is None:
        saved = ", with a checkpoint saved" if directory.checkpoints() else ""
        say(f"stopped{saved}. To resume:\n{directory.resume_command}")
        return
    if summary["warning"]:
        say(printable(f"warning: {summary['warning']}"))
    shown, metric = set(), metrics.by_name(summary["metric"])
    for name in (summary["split"], "test", "cross_validation") if summary["split"] else ():
        if (scores := scores_in(summary, name)) and scores["images"] not in shown:
            shown.add(scores["images"])
            for line in format_scores(scores, "linear probe" if name == "cross_validation" else name, task, metric):
                say(printable(line))
    if "target_accuracy" in summary:
        epoch = summary["epoch_to_target"]
        when = "not reached" if epoch is None else f"reached at epoch {epoch:g}, in {summary['time_to_target']:,.0f} s"
        say(f"the target of {summary['target_accuracy']:.1%} was {when}")
    if summary["time_to_train"]:
        compiling = f", of which compiling took {seconds:,.0f} s" if (seconds := summary["compile_seconds"]) else ""
        say(f"trained in {summary['time_to_train']:,.0f} s{compiling}")
    say(f"the model is in {directory.path / summary['model_file']}, and the report in {directory.report}")


def format_scores(scores: Record, name: str, task: "Task", metric: metrics.Metric) -> list[str]:
    main = f"{name} {metric.describe(scores)} on {scores['samples']:,} images of {scores['images']}"
    return [main, task.format_other_scores(scores, metric)]


def _class_count_table(data: Dataset) -> list[str]:
    """Return a table of image counts by class. With many classes, only the smallest and the largest are shown."""
    classes, is_single = len(data.class_names), data.task == "single-label"
    counts = {
        n: np.bincount(x.labels, minlength=classes) if is_single else x.labels.sum(0) for n, x in data.sets.items()
    }
    shown: list[int] = [*range(len(data.class_names))]
    if len(shown) > _CLASSES_SHOWN:
        order = np.argsort(counts["train"], kind="stable").tolist()
        shown = order[: _CLASSES_SHOWN // 2] + order[-_CLASSES_SHOWN // 2 :]
    rows = [([*counts], "class" if is_single else "label")]
    rows += [([f"{each[label]:,}" for each in counts.values()], data.class_names[label]) for label in shown]
    lines = [
        "".join(f"{cell:>{len(name) + 2}}" for cell, name in zip(cells, counts, strict=True)) + f"  {label}"
        for cells, label in rows
    ]
    if hidden := len(data.class_names) - len(shown):
        lines.insert(
            1 + _CLASSES_SHOWN // 2, f"  ... {hidden:,} more{' classes' * is_single}; split.csv lists them all"
        )
    return lines


def _target_ranges(data: Dataset) -> list[str]:
    quantiles = np.quantile(data.training.labels[:, :_CLASSES_SHOWN], [0, 1, 0.5], axis=0).T
    return [
        "  {}: from {} to {} in training, with a median of {}".format(name, *map(metrics.number, values))
        for name, values in zip(data.class_names, quantiles, strict=False)
    ]


class Display(logging.Handler):
    """The `ProgressListener` that prints a run's progress. Inside its `with` block, it also prints treadle's log."""

    def __init__(
        self, job: Job, directory: RunDirectory, device: str, network: "Network", *, silent: bool = False
    ) -> None:
        super().__init__()
        self._silent = silent
        self._job = job
        self._directory = directory
        self._device = device
        self._network = network
        self._bar = None if silent else progress_bar()
        self._speed_text = ""
        self._last_line = time.monotonic()
        self._logger = logging.getLogger("treadle")

    def __enter__(self) -> Self:
        self._logger.addHandler(self)
        self._logger.setLevel(logging.INFO)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(logging.NOTSET)
        if self._bar:
            self._bar.close()

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())

    def on_start(self, updates: int) -> None:
        job, data, plan = self._job, self._job.data, self._job.plan
        self._say(f"data    {data.description}")
        task = "" if data.task == "single-label" else f"{data.task}, "
        lines = [f"{task}{self._network.card.outputs_text}, {'x'.join(map(str, data.shape))}"]
        for part, images in data.sets.items():
            folds = f", in {job.recipe.folds} folds" if part == "train" and job.recipe.folds else ""
            lines.append(f"{part}: {len(images):,} images of {data.location(part)}{folds}")
        lines += _target_ranges(data) if data.task == "regression" else _class_count_table(data)
        if (level := data.white_level) != WHITE_16_BIT:
            lines.append(f"the 16-bit images use {level.bit_length()} bits, so {level:,} is read as white")
        for line in (*lines, *data.notes):
            self._say(f"        {line}")
        name, weights = self._network.card.model_name, (job.recipe.pretrained_weights or "").partition("@")[0]
        origin = f" from {weights}" if weights not in ("", name) else ""
        self._say(f"model   {name}{origin} on {self._device}, {job.precision_name}")
        for note in self._network.notes:
            self._say(f"        {note}")
        epochs = (
            f"{job.updates // job.updates_per_epoch} x {job.updates_per_epoch:,} updates of {plan.global_batch:,} "
            f"images (micro-batch {plan.micro_batch}, replicas {plan.replicas}, accumulation {plan.accumulation})"
        )
        if job.has_probe:
            epochs = "a linear probe" + f", then {'up to ' * bool(job.recipe.patience)}{epochs}" * bool(job.updates)
        self._say(f"recipe  {job.recipe_name}: {epochs}")
        if job.recipe.time_limit:
            self._say(f"        time limit {timedelta(seconds=round(job.recipe.time_limit))}")
        if not job.has_probe:
            saving = f"every {job.checkpoint_period:,}" if job.recipe.ckpts_per_epoch else "only if interrupted"
            self._say(f"        a log line every {job.log_period:,} updates, a checkpoint {saving}")
        if ignored := ignored_options(job.recipe):
            self._say(f"        these options have no effect here: {', '.join(ignored)}")
        self._say(f"run     {self._directory.path}" + (f", resumed after update {updates:,}" if updates else ""))
        if self._bar:
            self._bar.show("starting", updates, job.updates or 1, "")

    def on_features(self, name: str, done: int, total: int) -> None:
        if self._bar:
            self._bar.show(name, done, total, f"{done:,}/{total:,} images")
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._say(f"{name}  {done:,}/{total:,} images")

    def on_progress(self, updates: int, loss: float, images_per_second: float) -> None:
        job = self._job
        self._speed_text = speed_text(images_per_second, "images", (job.updates - updates) * job.plan.global_batch)
        epoch, status = self._epoch(updates), f"loss {loss:.3f}  {self._speed_text}"
        if self._bar:
            self._bar.show(epoch, updates, job.updates, status)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._say(f"{epoch}  update {updates:,}/{job.updates:,}  {status}")

    def on_log(self, record: dict[str, Any]) -> None:
        updates = record["updates"]
        parts = [self._epoch(updates), f"loss {record['loss']:.3f}"]
        for name in self._network.task.training_metrics:
            parts.append(f"{metrics.METRICS[name].title} {metrics.METRICS[name].text(record[f'training_{name}'])}")
        if updates % self._job.updates_per_epoch:
            parts.insert(1, f"update {updates:,}/{self._job.updates:,}")
        if (metric := metrics.by_name(self._job.metric)).validation_key in record:
            title = "" if metric.key in self._network.task.training_metrics else f"{metric.title} "
            parts.append(f"{self._job.monitored_set} {title}{metric.text(record[metric.validation_key])}")
        self._say("  ".join(parts if self._bar else [*parts, self._speed_text]))

    def _epoch(self, updates: int) -> str:
        return f"epoch {math.ceil(updates / self._job.updates_per_epoch)}/{self._job.recipe.num_epochs}"

    def _say(self, line: str) -> None:
        self._last_line, line = time.monotonic(), printable(line)
        if self._bar:
            self._bar.say(line)
        elif not self._silent:
            say(line)
