"""The copies of datasets in treadle's cache: unpacked archives, and data that was in memory. Old ones are deleted.

A process that uses any copy holds a shared lock until it exits, and copies are deleted only under the exclusive lock.
"""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from functools import cache as once
from pathlib import Path

from treadle import files
from treadle.vision.data import cache

UNPACKED, IN_MEMORY = "unpacked", "in-memory"
MAX_IDLE_DAYS = 30
_in_use = set[Path]()


def folder(kind: str) -> Path:
    (path := cache.folder() / kind).mkdir(parents=True, exist_ok=True)
    return path


def use(path: Path, *, replaces: str | None = None) -> None:
    """Keep the copy that holds `path`, if there is one, and delete the copies that have been idle for too long.

    Copies whose names start with `replaces` are earlier versions of this one, and are deleted at once.
    """
    root, path = files.absolute(cache.folder()), files.absolute(path)
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    if len(parts) < 2 or parts[0] not in (UNPACKED, IN_MEMORY) or (copy := root.joinpath(*parts[:2])) in _in_use:
        return
    _in_use.add(copy)
    with suppress(OSError):  # The cache may be read-only, or its file system may have no locks.
        lock = _lock_file(root)
        try:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _delete_old(root, replaces)
        finally:
            fcntl.flock(lock, fcntl.LOCK_SH)
        os.utime(copy)


@once
def _lock_file(root: Path) -> int:
    return os.open(root / ".copies.lock", os.O_RDWR | os.O_CREAT, 0o666)


def _delete_old(root: Path, replaces: str | None) -> None:
    oldest = time.time() - MAX_IDLE_DAYS * 86_400
    for copy in [path for kind in (UNPACKED, IN_MEMORY) for path in root.glob(f"{kind}/*") if path not in _in_use]:
        if not copy.is_symlink() and (copy.stat().st_mtime < oldest or (replaces and copy.name.startswith(replaces))):
            if copy.is_dir():  # Renamed first, so that a crash never leaves half of a copy under its name.
                shutil.rmtree(copy.rename(copy.with_name(f"{files.PARTIAL_PREFIX}deleted-{time.time_ns()}")))
            else:
                copy.unlink()
