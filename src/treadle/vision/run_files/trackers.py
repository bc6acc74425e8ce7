"""Sends a run's metrics to TensorBoard, Weights & Biases and an MLPerf log."""

import importlib.util
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from treadle import files
from treadle.errors import InputError
from treadle.vision.job import Job
from treadle.vision.options.recipe import Recipe
from treadle.vision.scoring.records import Record


class Tracker(Protocol):
    def on_log(self, record: Record) -> None: ...
    def on_finish(self, summary: Record) -> None: ...
    def close(self) -> None: ...


def check_installed(recipe: Recipe) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(recipe, package) and importlib.util.find_spec(package) is None:
            raise InputError(f"--{package} needs a package that is not installed; run `pip install {package}`")


@contextmanager
def opened(job: Job, folder: Path, updates: int) -> Iterator[list[Tracker]]:
    """Open the trackers that the recipe asks for. `updates` is the update count at which the run starts or resumes."""
    wanted: dict[Callable[..., Tracker], bool] = {
        _TensorBoard: job.recipe.tensorboard,
        _WeightsAndBiases: job.recipe.wandb,
        _MlPerf: job.recipe.mlperf_logging,
    }
    with ExitStack() as stack:
        yield [stack.enter_context(closing(kind(job, folder, updates))) for kind, on in wanted.items() if on]


class _TensorBoard:
    def __init__(self, job: Job, folder: Path, updates: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", purge_step=updates + 1)

    def on_log(self, record: Record) -> None:
        for name, value in record.items():
            if name != "updates" and value is not None:
                self._writer.add_scalar(name, value, record["updates"])
        self._writer.flush()

    def on_finish(self, summary: Record) -> None:
        self._writer.add_text("summary", f"```json\n{json.dumps(summary, indent=1)}\n```", summary["updates"])

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Logs to Weights & Biases. The account, the project and the mode come from wandb's own settings."""

    def __init__(self, job: Job, folder: Path, updates: int) -> None:
        import wandb

        if not (identity := folder / "wandb-id.txt").exists():  # So that a resume continues the same W&B run.
            files.write_text(identity, secrets.token_hex(8))
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "treadle"),
                name=job.recipe.wandb_run_name or folder.name,
                tags=job.recipe.wandb_tags,
                config=job.recipe.to_options(),
                dir=folder,
                id=identity.read_text(encoding="utf-8"),
                resume="allow",
            )
        except wandb.Error as error:
            raise InputError(f"Weights & Biases cannot start: {error}") from None

    def on_log(self, record: Record) -> None:
        self._run.log(record, step=record["updates"])

    def on_finish(self, summary: Record) -> None:
        self._run.summary.update(summary)

    def close(self) -> None:
        self._run.finish()


class _MlPerf:
    """Logs timing and accuracy events in MLPerf Training's format. A submission would need more events."""

    def __init__(self, job: Job, folder: Path, updates: int) -> None:
        self._file = (folder / "mlperf.log").open("a", encoding="utf-8")
        self._write("POINT_IN_TIME", "global_batch_size", job.plan.global_batch)
        self._write("POINT_IN_TIME", "train_samples", len(job.data.training))
        self._write("POINT_IN_TIME", "eval_samples", len(job.data.sets.get(job.monitored_set, ())))
        self._write("INTERVAL_START", "run_start", None)

    def on_log(self, record: Record) -> None:
        if "validation_accuracy" in record:
            self._write("POINT_IN_TIME", "eval_accuracy", record["validation_accuracy"], epoch_num=record["epoch"])

    def on_finish(self, summary: Record) -> None:
        self._write("INTERVAL_END", "run_stop", None, status="success" if summary.get("epoch_to_target") else "aborted")

    def close(self) -> None:
        self._file.close()

    def _write(self, kind: str, key: str, value: object, **metadata: Any) -> None:
        event = {"namespace": "", "time_ms": time.time_ns() // 10**6, "event_type": kind, "key": key, "value": value}
        print(":::MLLOG", json.dumps(event | {"metadata": metadata}), file=self._file, flush=True)
