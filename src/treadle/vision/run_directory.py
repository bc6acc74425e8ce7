"""The files of a run. docs/training.md describes them."""

import itertools
import json
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from treadle import files
from treadle.errors import InputError
from treadle.vision import config
from treadle.vision.data.dataset import Dataset
from treadle.vision.job import Job
from treadle.vision.recipe import HINTS, LAYOUT, in_group

MODEL_SUFFIXES = (".keras", ".onnx", ".safetensors")
_LOCK = ".lock"
_FIRST_MODEL = ".first-model"
# What a resumed run may change, because the weights do not depend on it.
_FREE_ON_RESUME = {
    *("dataset-path", "skip-unreadable", "cache-mib", "pipeline-num-parallel", "validation-micro-batch-size"),
    *("logs-per-epoch", "ckpts-per-epoch", "first-ckpt-epoch", "keep-checkpoints", "checkpoint-input-dir", "clean-dir"),
    *("feature-cache-mib", "augment-on-device", "tensorboard", "wandb", "wandb-run-name", "wandb-tags"),
    *in_group(LAYOUT),
    *in_group(HINTS),
}


def model_in(path: Path, *, best: bool = False) -> Path:
    """Return the model file of a run directory, or the path itself if that is a file."""
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if best:
            raise InputError(f"--best needs a run directory, and {path} is a file")
        return path
    run = RunDirectory(path)
    for suffix in MODEL_SUFFIXES:
        if run.model(suffix, best=best).is_file():
            return run.model(suffix, best=best)
    if best and run.config_file.exists() and run.saved_options().get("linear-probe"):
        return model_in(path)  # Such a run's model is its best.
    if not run.config_file.exists():
        raise InputError(f"{path} is not a run directory: it has no model and no {run.config_file.name}")
    if best:
        raise InputError(f"the run in {path} has no best model, since it has not validated")
    raise InputError(f"the run in {path} has not finished; run `{run.resume_command}`, or take its best model so far")


def output_file(name: str | os.PathLike[str], suffix: str, model: Path) -> Path:
    """Check the name of a file to make from `model`, and make its folder."""
    path = Path(name).expanduser()
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"{name} is not the name of a {suffix} file")
    if path.exists() and path.samefile(model):
        raise InputError(f"{path} is the model itself; export to another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def unused(cls, job: Job) -> "RunDirectory":
        source = Path((job.recipe.model_name or job.recipe.weights or "").rpartition(":")[2])
        stem = f"{source.name.partition('@')[0].partition('.')[0]}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (Path("runs", f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def model(self, suffix: str, *, best: bool = False) -> Path:
        return self.path / f"{'best' if best else 'model'}{suffix}"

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
            if key not in _FREE_ON_RESUME and value != saved[key]:
                raise InputError(f"the run in {self.path} has {key}={saved[key]}; it cannot resume with {value}")
        if (wanted := job.recipe.checkpoint_output_dir) not in (None, own := files.absolute(self._checkpoints)):
            raise InputError(f"the run in {self.path} keeps its checkpoints in {own}; it cannot resume with {wanted}")

    @contextmanager
    def opened(self, job: Job, *, resume: bool) -> Iterator[None]:
        """Create the folder, and keep other runs out of it. The lock ends with the process."""
        with ExitStack() as stack:
            stack.enter_context(_locked(self.path))
            if not resume:
                self.check_unused()
            if elsewhere := files.absolute(self._checkpoints) if resume else job.recipe.checkpoint_output_dir:
                if elsewhere != files.absolute(self.path):
                    stack.enter_context(_locked(elsewhere))
                if not resume:
                    self._link_checkpoints(elsewhere)
            yield

    def write_config(self, job: Job) -> None:
        files.write_text(self.config_file, job.recipe.to_yaml())
        if job.data.skipped:
            files.write_text(self.path / "skipped.txt", "".join(f"{image.cause}\n" for image in job.data.skipped))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.write_text(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")
        (self.path / _FIRST_MODEL).unlink(missing_ok=True)

    def note_first_model(self, seconds: float) -> bool:
        """Keep the time for the summary, which another process may write. Return False if there was a model before."""
        if first := not (self.path / _FIRST_MODEL).exists():
            files.write_text(self.path / _FIRST_MODEL, str(seconds))
        return first

    def seconds_to_first_model(self) -> float:
        return float((self.path / _FIRST_MODEL).read_text(encoding="utf-8"))

    @property
    def finished(self) -> bool:
        return (self.path / "summary.json").exists()

    def trained_on(self, data: Dataset) -> bool:
        """Whether the training set is the one in the summary, if there is a summary yet."""
        return not self.finished or data.fingerprint().encode() in (self.path / "summary.json").read_bytes()

    def checkpoint(self, updates: int) -> Path:
        return self._checkpoints / f"update-{updates:09d}"

    def checkpoints(self) -> list[Path]:
        """The oldest first. A folder without its index was cut off while it was written, and does not count."""
        return sorted(index.parent for index in self._checkpoints.glob("update-*/checkpoint.json"))

    def newest_checkpoint(self) -> Path | None:
        return max(self.checkpoints(), default=None)

    def prune(self, updates: int, keep: int, best: int | None) -> None:
        """Of the checkpoints up to `updates`, leave the newest `keep` and the best."""
        earlier = [path for path in reversed(self.checkpoints()) if path <= self.checkpoint(updates)]
        for path in earlier[keep:]:
            if best is None or path != self.checkpoint(best):
                (path / "checkpoint.json").unlink()
                shutil.rmtree(path)

    def append_metrics(self, record: Mapping[str, Any]) -> int:
        """Add a line to the log, and return the log's size."""
        with self._metrics.open("ab") as log:
            log.write(json.dumps(record).encode() + b"\n")
            return log.tell()

    def rewind_metrics(self, size: int) -> None:
        """Drop the lines that a resumed run is about to write again."""
        with self._metrics.open("ab") as log:
            log.truncate(min(size, log.seek(0, os.SEEK_END)))

    def read_metrics(self) -> list[dict[str, Any]]:
        """A line that a power cut has damaged is left out."""
        records = []
        for line in self._metrics.read_bytes().splitlines():
            with suppress(ValueError):
                records.append(json.loads(line))
        return records

    @property
    def _metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def _checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def _link_checkpoints(self, elsewhere: Path) -> None:
        if any(elsewhere.glob("update-*")):
            raise InputError(f"{elsewhere} holds another run's checkpoints; choose another --checkpoint-output-dir")
        if elsewhere != files.absolute(self._checkpoints):
            self._checkpoints.symlink_to(elsewhere, target_is_directory=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another run is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be used by a run: {error.strerror}") from None
    with lock:
        yield


def _is_scratch(path: Path) -> bool:
    return path.name == _LOCK or path.name.startswith(files.PARTIAL_PREFIX)
