"""The folder that `Trainer.fit` writes. docs/fit.md describes its files."""

import json
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from treadle import files
from treadle.engine import checkpoint
from treadle.engine.core import Tensors
from treadle.engine.data import length_of
from treadle.engine.fitting.options import FitOptions
from treadle.engine.plan import Plan
from treadle.errors import InputError

FORMAT_VERSION = 1
_PLAN_FIELDS = (
    *("micro_batch", "accumulation", "replicas", "norm_group", "reduction", "precision", "loss_scale"),
    *("stochastic_rounding", "seed"),
)
"""The fields that decide the weights."""


def run_settings(
    options: FitOptions, plan: Plan, model: Tensors, optimizers: Sequence[torch.optim.Optimizer]
) -> dict[str, Any]:
    """Return what tells one run from another, and so cannot change on a resume."""
    settings = {name: getattr(plan, name) for name in _PLAN_FIELDS}
    shapes = [(name, tuple(tensor.shape)) for name, tensor in model.items()]
    settings["weight_shapes"] = f"{zlib.crc32(repr(shapes).encode()):08x}"
    settings["optimizers"] = [
        {"class": type(each).__name__} | {name: value for name, value in each.defaults.items() if type(value) is float}
        for each in optimizers
    ]
    for name, data in (("batches", options.batches), ("validation", options.validation)):
        settings[name] = None if data is None else f"{type(data).__name__} of {length_of(data) or 'unknown length'}"
    scoring = {"monitor": options.monitored, "mode": options.mode}
    return settings | scoring | {"weight_averaging": float(options.weight_averaging)}


class FitDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / "best", path / "last"
        self.start = path / "start"
        """The checkpoint from before the first update. It is deleted once `last` exists."""
        self._settings = path / "fit.json"

    @contextmanager
    def opened(self, settings: Mapping[str, Any], *, resume: bool) -> Iterator[Path | None]:
        """Lock the folder, and yield the checkpoint to resume from, if any. `settings` identify the run."""
        self._checkpoint_to_resume(
            settings, resume
        )  # First without the lock, whose file would stay in a refused folder.
        with files.locked(self.path):
            if (found := self._checkpoint_to_resume(settings, resume)) is None:
                self.remove_start()
                files.write_text(self._settings, json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=1))
            yield found

    def remove_start(self) -> None:
        if self.start.exists():
            (self.start / checkpoint.INDEX).unlink(missing_ok=True)
            shutil.rmtree(self.start)

    def _checkpoint_to_resume(self, settings: Mapping[str, Any], resume: bool) -> Path | None:
        if (saved := self._read_settings()) is None:
            if self.path.exists() and not (self.path.is_dir() and all(map(files.is_leftover, self.path.iterdir()))):
                raise InputError(f"{self.path} is neither empty nor the folder of a `fit`; choose another directory")
            return None
        # A run that failed before its first real checkpoint has nothing to lose, so a corrected script may replace it.
        has_results = _is_checkpoint(self.last) or _is_checkpoint(self.best)
        if has_results and not resume:
            raise InputError(f"{self.path} already holds a run; pass resume=True, or choose another directory")
        for name, value in json.loads(json.dumps(settings)).items():
            if saved.get(name) != value:
                if not has_results:
                    return None
                raise InputError(
                    f"{self.path} holds another run: it has {name}={saved.get(name)!r}, and this one has {value!r}; "
                    "choose another directory"
                )
        found = next(filter(_is_checkpoint, (self.last, self.start)), None)
        if has_results and not found:
            raise InputError(f"the run in {self.path} cannot resume, because {self.last} is missing")
        return found if resume else None

    def _read_settings(self) -> dict[str, Any] | None:
        try:
            saved = json.loads(self._settings.read_bytes())
            version = saved["format_version"]
        except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError):
            return None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, but this treadle reads version {FORMAT_VERSION}; "
                "upgrade treadle"
            )
        return saved


def _is_checkpoint(folder: Path) -> bool:
    return (folder / checkpoint.INDEX).exists()
