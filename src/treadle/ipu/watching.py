"""Sees the Keras objects that are made in a block. Keras has no hook for that."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

IN_SCOPE = ContextVar("in an IPUStrategy scope", default=False)


@contextmanager
def on_creation(cls: Any, note: Callable[[Any], None]) -> Iterator[None]:
    """Pass each instance that this thread makes in the block to `note`. Afterwards the class is as it was."""
    original, thread, is_open = cls.__init__, threading.get_ident(), True

    @functools.wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if is_open and threading.get_ident() == thread:
            note(self)

    # Keras makes an operation's config with `getfullargspec`, which does not look through `functools.wraps`.
    vars(initialise)["__signature__"] = inspect.signature(original)
    cls.__init__ = initialise
    try:
        yield
    finally:
        is_open = False
        if cls.__init__ is initialise:  # Otherwise another thread's block has wrapped it since.
            cls.__init__ = original
