"""An LRU cache of backbone features in SQLite, shared by all of a user's runs."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

from treadle.vision.data import cache

log = logging.getLogger("treadle")
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS features (key BLOB NOT NULL UNIQUE, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_time ON uses (time);
"""


class FeatureCache:
    """Maps keys to feature bytes. An I/O error disables the cache with a warning, and a corrupt file is recreated."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._path = cache.folder() / "features.sqlite"

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        if self._max_bytes:
            with self._handling_errors(), self._transaction() as database:
                for key in keys:
                    found.update(database.execute("SELECT key, value FROM features WHERE key = ?", (key,)))
                _touch(database, found)
        return found

    def write(self, entries: Mapping[bytes, bytes]) -> None:
        if not (self._max_bytes and entries):
            return
        with self._handling_errors(), self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", entries.items())
            _touch(database, entries)
            query = "SELECT key FROM uses ORDER BY time LIMIT 16"
            while _size(database) > self._max_bytes and (oldest := database.execute(query).fetchall()):
                database.executemany("DELETE FROM features WHERE key = ?", oldest)
                database.executemany("DELETE FROM uses WHERE key = ?", oldest)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._path, timeout=30)) as database, database:
            database.executescript(_SCHEMA + "BEGIN IMMEDIATE;")
            yield database

    @contextmanager
    def _handling_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            self._max_bytes = 0
            log.warning("features are not cached, since %s cannot be used: %s", self._path, error)
        except sqlite3.DatabaseError:
            with suppress(OSError):
                self._path.unlink()


def _touch(database: sqlite3.Connection, entries: Mapping[bytes, bytes]) -> None:
    now = time.time()
    database.executemany("INSERT OR REPLACE INTO uses VALUES (?, ?)", ((key, now) for key in entries))


def _size(database: sqlite3.Connection) -> int:
    pragmas = "page_count", "freelist_count", "page_size"
    pages, free, size = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas)
    return (pages - free) * size
