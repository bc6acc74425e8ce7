"""Opens the loggers that a recipe asks for: TensorBoard, Weights & Biases and an MLPerf log."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from treadle.engine.reporting import Logger, TensorBoard, WeightsAndBiases, is_installed
from treadle.errors import InputError
from treadle.vision.job import Job
from treadle.vision.options.recipe import Recipe
from treadle.vision.scoring import metrics
from treadle.vision.scoring.records import Record


def check_installed(recipe: Recipe) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(recipe, package) and not is_installed(package):
            raise InputError(f"--{package} needs a package that is not installed; run `pip install {package}`")


@contextmanager
def opened(job: Job, folder: Path, updates: int) -> Iterator[list[Logger]]:
    """Open the trackers that the recipe asks for. `updates` is the update count at which the run starts or resumes."""
    recipe, loggers = job.recipe, list[Logger]()
    with ExitStack() as stack:
        if recipe.tensorboard:
            loggers.append(stack.enter_context(closing(TensorBoard(folder, updates))))
        if recipe.wandb:
            wandb = WeightsAndBiases(folder, recipe.to_options(), recipe.wandb_run_name, recipe.wandb_tags)
            loggers.append(stack.enter_context(closing(wandb)))
        if recipe.mlperf_logging:
            loggers.append(stack.enter_context(closing(_MlPerf(job, folder))))
        yield loggers


class _MlPerf:
    """Logs timing and accuracy events in MLPerf Training's format. A submission would need more events."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._file = (folder / "mlperf.log").open("a", encoding="utf-8")
        self._score_key = metrics.by_name(job.metric).validation_key
        self._write("POINT_IN_TIME", "global_batch_size", job.plan.global_batch)
        self._write("POINT_IN_TIME", "train_samples", len(job.data.training))
        self._write("POINT_IN_TIME", "eval_samples", len(job.data.sets.get(job.monitored_set, ())))
        self._write("INTERVAL_START", "run_start", None)

    def on_log(self, record: Record) -> None:
        if self._score_key in record:
            self._write("POINT_IN_TIME", "eval_accuracy", record[self._score_key], epoch_num=record["epoch"])

    def on_finish(self, summary: Record) -> None:
        self._write("INTERVAL_END", "run_stop", None, status="success" if summary.get("epoch_to_target") else "aborted")

    def close(self) -> None:
        self._file.close()

    def _write(self, kind: str, key: str, value: object, **metadata: Any) -> None:
        event = {"namespace": "", "time_ms": time.time_ns() // 10**6, "event_type": kind, "key": key, "value": value}
        print(":::MLLOG", json.dumps(event | {"metadata": metadata}), file=self._file, flush=True)
