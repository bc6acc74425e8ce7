"""PopART's `getLogger` and version functions."""

import logging
from importlib import metadata

from popart.errors import popart_exception
from treadle.errors import join_or

_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "WARNING": 30}
_LEVELS |= {"ERR": 40, "ERROR": 40, "CRITICAL": 50, "OFF": 60}


class Logger(logging.LoggerAdapter[logging.Logger]):
    """A Python logger that also accepts PopART's level names."""

    def setLevel(self, level: int | str) -> None:
        if isinstance(level, str) and level.upper() not in _LEVELS:
            raise popart_exception(f"{level!r} is no logging level; use {join_or(_LEVELS)}")
        super().setLevel(_LEVELS[level.upper()] if isinstance(level, str) else level)

    warn = logging.LoggerAdapter.warning


def getLogger(name: str = "all") -> Logger:
    """The logger "all" is treadle's root logger, and the others are its children."""
    return Logger(logging.getLogger("treadle" if name == "all" else f"treadle.popart.{name}"))


def versionNumber() -> tuple[int, int, int]:
    """The release of PopART whose API this follows."""
    return 3, 3, 0


def versionString() -> str:
    return f"{'.'.join(map(str, versionNumber()))} ({packageHash()})"


def packageHash() -> str:
    return f"treadle-{metadata.version('treadle')}"
