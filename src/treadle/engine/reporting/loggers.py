"""Writes a run's metrics to metrics.jsonl, CSV, TensorBoard and Weights & Biases."""

import csv
import importlib.util
import io
import json
import math
import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from treadle import files
from treadle.errors import InputError

Record = dict[str, Any]
"""A line of metrics.jsonl. It always has "updates"."""


class Logger(Protocol):
    def on_log(self, record: Record) -> None: ...
    def on_finish(self, summary: Record) -> None: ...
    def close(self) -> None: ...


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


class MetricsFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"

    def append(self, record: Mapping[str, Any]) -> int:
        """Append a line, and return the file's size in bytes. JSON has no NaN or infinity, so they become null."""
        with self._path.open("ab") as log:
            log.write(json.dumps({name: _finite(value) for name, value in record.items()}).encode() + b"\n")
            return log.tell()

    def rewind(self, size: int) -> None:
        """Drop the lines that a resumed run is about to write again."""
        with self._path.open("ab") as log:
            log.truncate(min(size, log.seek(0, os.SEEK_END)))

    def read(self) -> list[Record]:
        """Return the records, skipping any line that a crash has corrupted."""
        records = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError):
                records.append(json.loads(line))
        return records


class Csv:
    """Keeps metrics.csv equal to metrics.jsonl, which must get each record first."""

    def __init__(self, folder: Path) -> None:
        self._path, self._source = folder / "metrics.csv", MetricsFile(folder)
        self._rewrite()

    def on_log(self, record: Record) -> None:
        if record.keys() <= self._columns.keys():
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow({name: _finite(value) for name, value in record.items()})
        else:
            self._rewrite()

    def on_finish(self, summary: Record) -> None:
        pass

    def close(self) -> None:
        pass

    def _rewrite(self) -> None:
        records, text = self._source.read(), io.StringIO()
        self._columns = dict.fromkeys(["updates", *(name for record in records for name in record)])
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(records)
        files.write_text(self._path, text.getvalue())


class TensorBoard:
    """`updates` is the count at which the run starts or resumes. TensorBoard hides any older events after it."""

    def __init__(self, folder: Path, updates: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", purge_step=updates + 1)

    def on_log(self, record: Record) -> None:
        for name, value in record.items():
            if name != "updates" and isinstance(value, (int, float)):
                self._writer.add_scalar(name, value, record["updates"])
        self._writer.flush()

    def on_finish(self, summary: Record) -> None:
        self._writer.add_text("summary", f"```json\n{json.dumps(summary, indent=1)}\n```", summary["updates"])

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """The account, the project and the mode come from wandb's own settings.

    A run that is closed before `on_finish` has diverged, failed or been stopped, and W&B shows it as failed.
    """

    def __init__(
        self, folder: Path, config: Mapping[str, Any], name: str | None = None, tags: Sequence[str] | None = None
    ) -> None:
        import wandb

        if not (identity := folder / "wandb-id.txt").exists():  # So that a resume continues the same W&B run.
            files.write_text(identity, secrets.token_hex(8))
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "treadle"),
                name=name or folder.name,
                tags=tags,
                config=config,
                dir=folder,
                id=identity.read_text(encoding="utf-8"),
                resume="allow",
            )
        except wandb.Error as error:
            raise InputError(f"Weights & Biases cannot start: {error}") from None
        self._run.define_metric("*", step_metric="updates")
        self._exit_code = 1

    def on_log(self, record: Record) -> None:
        # With `step=`, wandb holds a record back until the next step, or with `commit=True` drops a second record of
        # the same step. `fit` writes two when a logged update also ends an epoch.
        self._run.log(record, commit=True)

    def on_finish(self, summary: Record) -> None:
        self._run.summary.update(summary)
        self._exit_code = 0

    def close(self) -> None:
        self._run.finish(exit_code=self._exit_code)


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
