"""treadle's cache folder, and on-disk memoization of slow scans over a dataset's files."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from treadle import files

MIN_BYTES_TO_CACHE = 16 << 20
"""A scan over fewer bytes than this is cheap, so its result is not cached."""


def folder() -> Path:
    return platformdirs.user_cache_path("treadle")


def memoize(key: str, paths: Sequence[str | Path], compute: Callable[[], Any]) -> Any:
    """Return `compute()`, cached as JSON under `key` until the size or timestamps of any of `paths` change.

    A file lock lets one process compute while the others wait. An unwritable cache is ignored.
    """
    digest, size = hashlib.sha256(key.encode()), 0
    for path in paths:
        digest.update(os.fsencode(path))
        with suppress(OSError):
            stat = os.stat(path)  # noqa: PTH116  # `Path` is too slow for millions of files.
            digest.update(f" {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\n".encode())
            size += stat.st_size
    if size < MIN_BYTES_TO_CACHE:
        return compute()
    entry = folder() / "indexes" / f"{digest.hexdigest()}.json"
    try:
        lock = filelock.FileLock(entry.with_suffix(".lock")).acquire()
    except OSError:
        return compute()
    with lock:
        with suppress(OSError, ValueError):
            return json.loads(entry.read_bytes())
        value = compute()
        with suppress(OSError):
            files.write_text(entry, json.dumps(value))
        return value
