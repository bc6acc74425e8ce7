"""What a run shows: a progress bar on a terminal, and plain lines anywhere else."""

import logging
import math
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from treadle.cli.tables import printable
from treadle.vision.job import Job, without_effect
from treadle.vision.run_directory import RunDirectory

if TYPE_CHECKING:
    from treadle.vision.networks.network import Network

_SECONDS_BETWEEN_LINES = 15
_CLASSES_SHOWN = 10


def say(line: str) -> None:
    """Print a line. Ctrl-C also ends the reader in `treadle train | tee log`, and the run must still save."""
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            try:
                return print(line, file=stream, flush=True)
            except BrokenPipeError:
                with suppress(BrokenPipeError):
                    stream.close()  # Or Python would flush it again as it exits, and fail.
    return None


class Display(logging.Handler):
    """Watches a training run. While it is open, it also shows the engine's log lines."""

    def __init__(
        self, job: Job, directory: RunDirectory, device: str, network: "Network", *, silent: bool = False
    ) -> None:
        super().__init__()
        self._silent = silent
        self._job = job
        self._directory = directory
        self._device = device
        self._network = network
        self._terminal = sys.stdout.isatty() and not silent
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(None), TextColumn("{task.fields[status]}")
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("starting", total=job.updates, status="")
        self._pace = ""
        self._last_line = time.monotonic()
        self._logger = logging.getLogger("treadle")

    def __enter__(self) -> Self:
        self._logger.addHandler(self)
        self._logger.setLevel(logging.INFO)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(logging.NOTSET)
        if self._terminal:
            self._bar.stop()

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())

    def started(self, updates: int) -> None:
        job, data, plan = self._job, self._job.data, self._job.plan
        self._say(f"data    {data.description}")
        self._say(
            f"        {len(data.training):,} training and {len(data.validation or ()):,} validation images, "
            f"{len(data.class_names):,} classes, {'x'.join(map(str, data.shape))}"
        )
        more = ", ..." if len(data.class_names) > _CLASSES_SHOWN else ""
        self._say(f"        {', '.join(data.class_names[:_CLASSES_SHOWN])}{more}")
        for note in data.notes:
            self._say(f"        {note}")
        origin = f" from {job.recipe.weights}" if job.recipe.weights else ""
        self._say(f"model   {self._network.card.model_name}{origin} on {self._device}, precision {plan.precision}")
        for note in self._network.notes:
            self._say(f"        {note}")
        self._say(
            f"recipe  {job.built_in}: {job.updates // job.updates_per_epoch} x {job.updates_per_epoch:,} updates of "
            f"{plan.global_batch:,} images (micro-batch {plan.micro_batch}, replicas {plan.replicas}, "
            f"accumulation {plan.accumulation})"
        )
        saving = f"every {job.checkpoint_period:,}" if job.recipe.ckpts_per_epoch else "only if interrupted"
        self._say(f"        a log line every {job.log_period:,} updates, a checkpoint {saving}")
        if idle := without_effect(job.recipe):
            self._say(f"        these have no effect here: {', '.join(idle)}")
        self._say(f"run     {self._directory.path}" + (f", resumed after update {updates:,}" if updates else ""))
        if self._terminal:
            self._bar.update(self._task, completed=updates)
            self._bar.start()

    def advanced(self, updates: int, loss: float, images_per_second: float) -> None:
        job = self._job
        left = timedelta(seconds=round((job.updates - updates) * job.plan.global_batch / images_per_second))
        self._pace = f"{images_per_second:,.{0 if images_per_second >= 100 else 1}f} images/s  {left} left"
        epoch, status = self._epoch(updates), f"loss {loss:.3f}  {self._pace}"
        if self._terminal:
            self._bar.update(self._task, completed=updates, description=epoch, status=status)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._say(f"{epoch}  update {updates:,}/{job.updates:,}  {status}")

    def logged(self, record: dict[str, Any]) -> None:
        updates = record["updates"]
        parts = [self._epoch(updates), f"loss {record['loss']:.3f}", f"accuracy {record['training_accuracy']:.1%}"]
        if updates % self._job.updates_per_epoch:
            parts.insert(1, f"update {updates:,}/{self._job.updates:,}")
        if "validation_accuracy" in record:
            parts.append(f"validation {record['validation_accuracy']:.1%}")
        self._say("  ".join(parts if self._terminal else [*parts, self._pace]))

    def _epoch(self, updates: int) -> str:
        return f"epoch {math.ceil(updates / self._job.updates_per_epoch)}/{self._job.recipe.num_epochs}"

    def _say(self, line: str) -> None:
        self._last_line, line = time.monotonic(), printable(line)
        if self._terminal:
            self._console.print(line)
        elif not self._silent:
            say(line)
