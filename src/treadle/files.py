"""Path resolution and atomic file writes."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-"
NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def absolute(path: str | Path) -> Path:
    """Resolve symlinks and expand `~`. Like a shell, and unlike `Path.expanduser`, leave an unknown `~user` as is."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which atomically replaces `path` when the block succeeds.

    After a crash or a power cut, `path` holds the old content or all of the new.
    """
    temporary = path.with_name(PARTIAL_PREFIX + path.name)
    try:
        yield temporary
        if path.exists():
            shutil.copymode(path, temporary)
        fsync(temporary)
        temporary.replace(path)
        fsync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))  # File names may not be valid UTF-8.


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
