"""Path resolution, atomic file writes and the lock on a run's folder."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.errors import InputError

PARTIAL_PREFIX = ".partial-"
_LOCK = ".lock"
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


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create a folder, and lock it against other runs. The lock is released if the process dies."""
    import filelock

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another run is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be used by a run: {error.strerror}") from None
    with lock:
        yield


def is_leftover(path: Path) -> bool:
    """Whether `path` is a lock or a half-written file, such as a killed process leaves."""
    return path.name == _LOCK or path.name.startswith(PARTIAL_PREFIX)


def fsync(path: Path) -> None:
    """Flush a file or a folder to the disk. Windows cannot open a folder, and flushes only a file open for writing."""
    posix = hasattr(os, "O_DIRECTORY")
    if not posix and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if posix else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
