"""The files of a run. docs/training.md describes them."""

import itertools
import json
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from treadle import files
from treadle.errors import InputError
from treadle.vision import config
from treadle.vision.job import Job

_LOCK = ".lock"
# What a resumed run may change, because the weights do not depend on it.
_FREE_ON_RESUME = {
    "dataset-path",
    "pipeline-num-parallel",
    "validation-micro-batch-size",
    "logs-per-epoch",
    "ckpts-per-epoch",
    *("pipeline-splits", "pipeline-stages", "device-mapping", "pipeline-schedule", "recomputation"),
}


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def unused(cls, model_name: str) -> "RunDirectory":
        stem = f"{model_name}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (Path("runs", f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def model(self) -> Path:
        return self.path / "model.keras"

    @property
    def resume_command(self) -> str:
        return shlex.join(["treadle", "train", "--resume", str(self.path)])

    def check_unused(self) -> None:
        if self.config_file.exists():
            raise InputError(f"{self.path} already holds a run; add --resume, or choose another --run-dir")
        if self.path.exists() and not (self.path.is_dir() and all(map(_is_scratch, self.path.iterdir()))):
            raise InputError(f"{self.path} exists and is not an empty folder; choose another --run-dir")

    def saved_options(self) -> config.Options:
        if not self.config_file.is_file():
            raise InputError(f"there is no run to resume in {self.path}: it has no {self.config_file.name}")
        return config.read(self.config_file)

    def check_same_recipe(self, job: Job) -> None:
        saved = job.recipe.from_options(self.saved_options()).to_options()
        for key, value in job.recipe.to_options().items():
            if value != saved[key] and key not in _FREE_ON_RESUME:
                raise InputError(f"the run in {self.path} has {key}={saved[key]}; it cannot resume with {value}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other runs out of it. The lock ends with the process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another run is writing to {self.path}") from None
        except OSError as error:
            raise InputError(f"{self.path} cannot be used as a run directory: {error.strerror}") from None
        with lock:
            yield

    def write_config(self, job: Job) -> None:
        files.write_text(self.config_file, job.recipe.to_yaml())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.write_text(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    @property
    def finished(self) -> bool:
        return (self.path / "summary.json").exists()

    def checkpoint(self, updates: int) -> Path:
        return self.path / "checkpoints" / f"update-{updates:09d}"

    def newest_checkpoint(self) -> Path | None:
        """A folder without its index was cut off while it was written, and does not count."""
        return max((index.parent for index in self.path.glob("checkpoints/update-*/checkpoint.json")), default=None)

    def append_metrics(self, record: Mapping[str, Any]) -> int:
        """Add a line to the log, and return the log's size."""
        with (self.path / "metrics.jsonl").open("ab") as log:
            log.write(json.dumps(record).encode() + b"\n")
            return log.tell()

    def rewind_metrics(self, size: int) -> None:
        """Drop the lines that a resumed run is about to write again."""
        with (self.path / "metrics.jsonl").open("ab") as log:
            log.truncate(min(size, log.seek(0, os.SEEK_END)))


def _is_scratch(path: Path) -> bool:
    return path.name == _LOCK or path.name.startswith(files.PARTIAL_PREFIX)
