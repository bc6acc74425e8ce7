"""Paths that users type, and atomic file writes."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-"
NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def absolute(path: str | Path) -> Path:
    """Expand `~` as a shell does: an unknown user's is left as it is."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has filled it.

    After a crash or a power cut, `path` holds the old content or all of the new.
    """
    scratch = path.with_name(PARTIAL_PREFIX + path.name)
    try:
        yield scratch
        if path.exists():
            shutil.copymode(path, scratch)
        flush(scratch)
        scratch.replace(path)
        flush(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")  # A file's name need not be text.


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
