"""treadle's folder in the user's cache, and the results of slow passes over a dataset that are kept there."""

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

WORTH_KEEPING = 16 << 20
"""A pass over fewer bytes than this is simply made again."""


def folder() -> Path:
    return platformdirs.user_cache_path("treadle")


def remembered(subject: str, paths: Sequence[str | Path], compute: Callable[[], Any]) -> Any:
    """Return the JSON value that `compute` gives, or gave when the files had the same sizes and times.

    Of the processes that ask at once, one does the work. A cache that cannot be written is done without.
    """
    digest, size = hashlib.sha256(subject.encode()), 0
    for path in paths:
        digest.update(os.fsencode(path))
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116  # There may be millions.
            digest.update(f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n".encode())
            size += status.st_size
    if size < WORTH_KEEPING:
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
