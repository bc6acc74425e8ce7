"""A progress bar for a terminal or a notebook."""

import html
import math
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any


def say(line: str) -> None:
    """Print a line. Fall back to stderr on a broken pipe, so that a run still saves when Ctrl-C has killed `tee`."""
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            try:
                return print(line, file=stream, flush=True)
            except BrokenPipeError:
                with suppress(BrokenPipeError):
                    stream.close()  # Otherwise Python flushes it again at exit, and fails.
    return None


def speed_text(rate: float, unit: str, remaining: int | None) -> str:
    """Format a rate in `unit` per second, and the time that the `remaining` ones will take, if that is known."""
    text = f"{rate:,.{0 if rate >= 100 else 1}f} {unit}/s"
    return text if remaining is None else f"{text}  {timedelta(seconds=round(remaining / rate))} left"


class TerminalBar:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(None), TextColumn("{task.fields[status]}")
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("starting", total=None, status="")

    def show(self, name: str, done: int, total: int | None, status: str) -> None:
        self._bar.update(self._task, completed=done, total=total, description=name, status=status)
        self._bar.start()

    def say(self, line: str) -> None:
        self._console.print(line)

    def close(self) -> None:
        self._bar.stop()


class NotebookBar:
    """A bar in one display output that is updated in place. It needs no widgets, so it works in every notebook."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._last_shown = -math.inf

    def show(self, name: str, done: int, total: int | None, status: str) -> None:
        from IPython.display import display

        if time.monotonic() - self._last_shown > 0.25 or done == total:
            extent = "" if total is None else f' value="{done}" max="{total}"'
            bar = f"{html.escape(name)} <progress{extent}></progress> {html.escape(status)}"
            content = {"text/html": bar, "text/plain": f"{name} {done}/{total or '?'}"}
            self._last_shown = time.monotonic()
            if self._handle is None:
                self._handle = display(content, raw=True, display_id=True)
            else:
                self._handle.update(content, raw=True)

    def say(self, line: str) -> None:
        say(line)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/html": "", "text/plain": ""}, raw=True)


def progress_bar() -> TerminalBar | NotebookBar | None:
    """Return the bar that suits the output, or None if that is a file or a pipe."""
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return NotebookBar()
    return TerminalBar() if sys.stdout is not None and sys.stdout.isatty() else None
