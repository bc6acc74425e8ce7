"""A temporary hook on the creation of Keras objects. Keras offers none, so this patches `__init__`."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def on_creation(cls: Any, hook: Callable[[Any], None]) -> Iterator[None]:
    """Call `hook` on each instance of `cls` that this thread creates in the block, and then restore the class."""
    original, thread, active = cls.__init__, threading.get_ident(), True

    @functools.wraps(original)
    def patched_init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if active and threading.get_ident() == thread:
            hook(self)

    # Set the signature, because Keras builds an operation's config with `getfullargspec`, which ignores `__wrapped__`.
    vars(patched_init)["__signature__"] = inspect.signature(original)
    cls.__init__ = patched_init
    try:
        yield
    finally:
        active = False
        if cls.__init__ is patched_init:  # Otherwise another thread has patched it since, so leave that patch in place.
            cls.__init__ = original
