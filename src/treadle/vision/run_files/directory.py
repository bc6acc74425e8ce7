"""Reads and writes the files of a run directory. docs/training.md describes them."""

import itertools
import json
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from treadle import files
from treadle.engine.reporting import MetricsFile
from treadle.errors import InputError
from treadle.vision.data.dataset import Digests
from treadle.vision.data.splits.manifest import Manifest, write_split_csv
from treadle.vision.job import Job
from treadle.vision.options import config
from treadle.vision.options.recipe import HINTS, LAYOUT, Recipe, in_group
from treadle.vision.run_files import checkpoint_link, model_files

# The options that may change on resume, because the weights do not depend on them.
_MAY_CHANGE_ON_RESUME = {
    *(
        "dataset-path",
        "image-dir",
        "skip-unreadable",
        "cache-mib",
        "pipeline-num-parallel",
        "validation-micro-batch-size",
    ),
    *("logs-per-epoch", "ckpts-per-epoch", "first-ckpt-epoch", "keep-checkpoints", "checkpoint-input-dir", "clean-dir"),
    *("feature-cache-mib", "augment-on-device", "tensorboard", "wandb", "wandb-run-name", "wandb-tags"),
    *("teacher", "unlabelled"),  # They may move. The manifest has digests of their contents.
    *in_group(LAYOUT),
    *in_group(HINTS),
}


class FoldOutputs(NamedTuple):
    """The cross-validated images, with their out-of-fold outputs and, for several labels, their folds' thresholds."""

    digests: Digests
    outputs: NDArray[np.float32]
    thresholds: NDArray[np.float32] | None = None

    def for_images(self, digests: Digests) -> "FoldOutputs":
        """Return the rows of these images, all of which must be here."""
        order = np.argsort(self.digests)
        rows = order[np.searchsorted(self.digests[order], digests)]
        return FoldOutputs(
            self.digests[rows], self.outputs[rows], None if self.thresholds is None else self.thresholds[rows]
        )


def model_in(path: Path, *, best: bool = False) -> Path:
    """Return the model file of a run directory, or the path itself if that is a file."""
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if best:
            raise InputError(f"--best needs a run directory, and {path} is a file")
        return path
    run = RunDirectory(path)
    if model := run.existing_model(best=best):
        return model
    if best and run.config_file.exists() and run.saved_options().get("linear-probe"):
        return model_in(path)  # A run with a linear probe keeps only its best model.
    if not run.config_file.exists():
        raise InputError(f"{path} is not a run directory: it has no model and no {run.config_file.name}")
    if best:
        raise InputError(f"the run in {path} has no best model, since it has not been validated")
    state = "is missing its model file" if run.summary_file.exists() else "has not finished"
    other = ", or use its best model so far with --best" if run.existing_model(best=True) else ""
    raise InputError(f"the run in {path} {state}; run `{run.resume_command}`{other}")


def output_file(name: str | os.PathLike[str], suffix: str, model: Path) -> Path:
    """Validate the path of a file to be written from `model`, and create its folder."""
    path = Path(name).expanduser()
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"{name} is not the name of a {suffix} file")
    if path.exists() and path.samefile(model):
        raise InputError(f"{path} is the model itself; export to another file")
    if model_files.is_runs_model(path):
        raise InputError(f"{path} is a name that the run in {path.parent} uses for its own model; choose another")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / model_files.CONFIG_NAME
        self.manifest_file = path / model_files.MANIFEST_NAME
        self.summary_file = path / model_files.SUMMARY_NAME
        self.report = path / "report.html"
        self.metrics = MetricsFile(path)
        self.start_dir = path / "start"
        """The folder for a copy of the starting weights."""
        self._fold_outputs = path / "folds.safetensors"
        self._checkpoints = path / "checkpoints"
        self._first_model_time = path / ".first-model"
        self._damaged = path / ".damaged"

    @classmethod
    def with_new_name(cls, job: Job) -> "RunDirectory":
        source = Path((job.recipe.model_name or job.recipe.weights or "").rpartition(":")[2])
        stem = f"{source.name.partition('@')[0].partition('.')[0]}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (Path("runs", f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    def model(self, suffix: str, *, best: bool = False) -> Path:
        return model_files.model_path(self.path, suffix, best=best)

    def existing_model(self, *, best: bool = False) -> Path | None:
        return model_files.existing_model(self.path, best=best)

    @property
    def resume_command(self) -> str:
        return shlex.join(["treadle", "train", "--resume", str(self.path.absolute())])

    def new_run_command(self, recipe: Recipe, *flags: str) -> str:
        """Return the command for a new run that starts from this one's model, on the recipe's data."""
        data = [str(recipe.dataset_path)] if recipe.dataset_path else []
        data += ["--dataset", recipe.dataset] if recipe.dataset else []
        for name in ("task", "label-column", "path-column", "image-dir", "group-column", "group-pattern"):
            data += [f"--{name}={value}"] if (value := getattr(recipe, name.replace("-", "_"))) else []
        data += [f"--corrections={self._corrections(recipe.corrections).absolute()}"] if recipe.corrections else []
        data += ["--synthetic-data", recipe.synthetic_data] if recipe.synthetic_data else []
        data += ["--skip-unreadable"] * recipe.skip_unreadable + ["--validation", "false"] * (not recipe.validation)
        return shlex.join(["treadle", "train", *data, "--weights", str(self.path.absolute()), *flags])

    def check_unused(self) -> None:
        if self.config_file.exists():
            raise InputError(f"{self.path} already holds a run; add --resume, or choose another --run-dir")
        if self.path.exists() and not (self.path.is_dir() and all(map(_is_leftover, self.path.iterdir()))):
            raise InputError(f"{self.path} exists and is not an empty folder; choose another --run-dir")

    def saved_options(self) -> config.Options:
        if not self.config_file.is_file():
            raise InputError(f"there is no run to resume in {self.path}: it has no {self.config_file.name}")
        return config.read(self.config_file)

    def check_same_recipe(self, job: Job, manifest: Manifest | None) -> None:
        saved = Recipe.from_options(self.saved_options()).to_options()
        original = Recipe.from_options(manifest.options).to_options() if manifest else saved
        for key, value in job.recipe.to_options().items():
            if key in _MAY_CHANGE_ON_RESUME or value == original[key]:
                continue
            cause = f"the run in {self.path} has {key}={original[key]}; it cannot resume with {value}"
            if key == "num-epochs" and value > original[key]:
                command = self.new_run_command(job.recipe, "--epochs", str(value - original[key]))
                finish = "" if self.finished else f"finish it with `{self.resume_command}`, and "
                cause += f", since its schedule ends there. To train longer, {finish}start from its model: `{command}`"
            raise InputError(f"{self.config_file} has been edited; undo that: " * (saved[key] != original[key]) + cause)
        new, old = job.recipe.checkpoint_output_dir, files.absolute(self._checkpoints)
        if new not in (None, old):
            raise InputError(f"the run in {self.path} keeps its checkpoints in {old}; it cannot resume with {new}")

    def check_checkpoints_are_there(self) -> None:
        checkpoint_link.check(self._checkpoints, has_logged=bool(self.metrics.read()))

    @contextmanager
    def opened(self, job: Job, *, resume: bool) -> Iterator[None]:
        """Create the folder, and lock it against other runs. The lock is released if the process dies."""
        with ExitStack() as stack:
            stack.enter_context(files.locked(self.path))
            if not resume:
                self.check_unused()
            else:
                checkpoint_link.detach_copy(self._checkpoints, will_delete=job.recipe.clean_dir)
            if checkpoint_dir := files.absolute(self._checkpoints) if resume else job.recipe.checkpoint_output_dir:
                if checkpoint_dir != files.absolute(self.path):
                    stack.enter_context(files.locked(checkpoint_dir))
                if not resume:
                    checkpoint_link.make(self._checkpoints, checkpoint_dir)
                checkpoint_link.claim(self._checkpoints)
            yield

    def write_config(self, job: Job) -> None:
        files.write_text(self.config_file, job.recipe.to_yaml())

    def write_manifest(self, job: Job, manifest: Manifest) -> None:
        if job.data.skipped:
            files.write_text(self.path / "skipped.txt", "".join(f"{image.cause}\n" for image in job.data.skipped))
        if job.recipe.synthetic_data is None:
            write_split_csv(self.path / "split.csv", job.split, job.folds if job.recipe.folds else None)
        if job.recipe.corrections and not self.manifest_file.exists():
            files.write_bytes(self._corrections(job.recipe.corrections), job.recipe.corrections.read_bytes())
        manifest.write(self.manifest_file)

    def _corrections(self, original: Path) -> Path:
        return self.path / f"corrections{original.suffix}"

    def record_damaged(self, digests: Digests) -> None:
        with self._damaged.open("ab") as file:
            file.write(digests.astype("<u8").tobytes())

    def damaged_images(self) -> Digests:
        """Return the digests of unreadable images that stopped the run. A resume accepts replacements for them."""
        return np.fromfile(self._damaged, "<u8") if self._damaged.exists() else np.empty(0, np.uint64)

    def write_fold_outputs(self, folds: FoldOutputs) -> None:
        arrays = {name: array for name, array in folds._asdict().items() if array is not None}
        files.write_bytes(self._fold_outputs, safetensors.numpy.save(arrays))

    def read_fold_outputs(self) -> FoldOutputs:
        if not self._fold_outputs.exists():
            return FoldOutputs(np.empty(0, np.uint64), np.empty(0, np.float32))
        try:
            stored = safetensors.numpy.load_file(self._fold_outputs)
            return FoldOutputs(stored["digests"], stored["outputs"], stored.get("thresholds"))
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{self._fold_outputs} is damaged: {error}") from None

    def clean(self, job: Job) -> None:
        """Delete the checkpoints if `--clean-dir` asks, and the starting weights once no checkpoint needs them."""
        if job.recipe.clean_dir:
            self.prune(job.updates, 0, None)
        if self.start_dir.exists() and not self.checkpoints():
            # Renamed first, so that a crash never leaves a half-deleted start/.
            shutil.rmtree(self.start_dir.rename(self.start_dir.with_name(files.PARTIAL_PREFIX + "start")))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.write_text(self.summary_file, json.dumps(summary, indent=2) + "\n")
        self._first_model_time.unlink(missing_ok=True)

    def record_first_model(self, seconds: float) -> bool:
        """Store the seconds until the first model was saved, for a resume to find. Return False if already stored."""
        if first := not self._first_model_time.exists():
            files.write_text(self._first_model_time, str(seconds))
        return first

    def seconds_to_first_model(self) -> float:
        return float(self._first_model_time.read_text(encoding="utf-8"))

    @property
    def finished(self) -> bool:
        return self.summary_file.exists() and self.existing_model() is not None

    def checkpoint(self, updates: int) -> Path:
        return self._checkpoints / f"update-{updates:09d}"

    def checkpoints(self) -> list[Path]:
        """Return the checkpoints, oldest first. A folder without checkpoint.json is incomplete, and is skipped."""
        return sorted(index.parent for index in self._checkpoints.glob("update-*/checkpoint.json"))

    def newest_checkpoint(self) -> Path | None:
        return max(self.checkpoints(), default=None)

    def prune(self, updates: int, keep: int, best: int | None) -> None:
        """Delete the checkpoints up to `updates`, except the newest `keep` and that of update `best`."""
        earlier = [path for path in reversed(self.checkpoints()) if path <= self.checkpoint(updates)]
        for path in earlier[keep:]:
            if best is None or path != self.checkpoint(best):
                (path / "checkpoint.json").unlink()
                shutil.rmtree(path)
        for path in set(self._checkpoints.glob("update-" + "[0-9]" * 9)) - set(self.checkpoints()):
            shutil.rmtree(path, ignore_errors=True)  # What a killed run had begun to write, such as its shards.


def _is_leftover(path: Path) -> bool:
    """Whether `path` may be a leftover of a run that was killed before it wrote config.yaml."""
    unused_link = path.name == "checkpoints" and checkpoint_link.is_unused(path)
    return unused_link or path.name == checkpoint_link.OWNER or files.is_leftover(path)
