"""The copies of datasets in treadle's cache: unpacked archives, and data that was in memory. Old ones are deleted.

A process that uses any copy holds a lock file of its own until it exits. Copies are deleted only if no other is held.
"""

import os
import shutil
import time
import uuid
from contextlib import suppress
from functools import cache as once
from pathlib import Path

import filelock

from treadle import files
from treadle.vision.data import cache

UNPACKED, IN_MEMORY = "unpacked", "in-memory"
MAX_IDLE_DAYS = 30
_USERS = ".users"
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
    # The cache may be read-only, or its file system may have no locks.
    with suppress(OSError, NotImplementedError), filelock.FileLock(root / f"{_USERS}.lock"):
        own = Path(_own_lock(root).lock_file)
        if not [path for path in (root / _USERS).glob("*.lock") if path.name != own.name and _is_held(path)]:
            _delete_old(root, replaces)
        os.utime(copy)


@once
def _own_lock(root: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(root / _USERS / f"{uuid.uuid4().hex}.lock", thread_local=False)
    lock.acquire()
    return lock


def _is_held(path: Path) -> bool:
    """Whether the lock's process still runs. If not, the file is deleted."""
    try:
        with filelock.FileLock(path).acquire(blocking=False):
            pass
    except filelock.Timeout:
        return True
    path.unlink(missing_ok=True)
    return False


def _delete_old(root: Path, replaces: str | None) -> None:
    oldest = time.time() - MAX_IDLE_DAYS * 86_400
    for copy in [path for kind in (UNPACKED, IN_MEMORY) for path in root.glob(f"{kind}/*") if path not in _in_use]:
        if not copy.is_symlink() and (copy.stat().st_mtime < oldest or (replaces and copy.name.startswith(replaces))):
            if copy.is_dir():  # Renamed first, so that a crash never leaves half of a copy under its name.
                shutil.rmtree(copy.rename(copy.with_name(f"{files.PARTIAL_PREFIX}deleted-{time.time_ns()}")))
            else:
                copy.unlink()
