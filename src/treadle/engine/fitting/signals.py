"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def stop_on_signal(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Call `stop` on Ctrl-C or SIGTERM, and yield the signals caught. A second Ctrl-C stops at once."""
    caught: list[int] = []

    def handle(number: int, frame: object) -> None:
        caught.append(number)
        if caught.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        stop()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None stands for a handler that was set outside Python.


def pass_on(caught: Sequence[int]) -> NoReturn:
    """Give the first signal to the program's handler, then raise. `caught` is empty if only another rank got one."""
    number = caught[0] if caught else signal.SIGTERM
    if caught and callable(handler := signal.getsignal(number)):
        handler(number, None)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
