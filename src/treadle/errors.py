"""treadle's exception types, and helpers that format text for messages and tables."""

import difflib
import re
from collections.abc import Iterable

_SPREADSHEET_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")


class InputError(ValueError):
    """An option, file or folder cannot be used. The message is one line that names the cause."""


class DimensionError(InputError):
    """Sizes, shapes or counts are inconsistent with each other."""


class UnsupportedError(InputError, NotImplementedError):
    """treadle does not support this option or kind of model, and refuses it rather than ignore it."""


def join_or(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def printable(text: str) -> str:
    """Escape control characters, which a terminal would interpret."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def escape_csv_formula(cell: str, prefix: str) -> str:
    """Put `prefix` before a CSV cell that a spreadsheet would run as a formula. Plain numbers are left alone."""
    return prefix + cell if _SPREADSHEET_FORMULA.match(cell) and not re.fullmatch(r"[-+]?[\d.]+", cell) else cell


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return "; did you mean X?" with the known name closest to `name`, or "" if none is close."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {matches[0]}?" if matches else ""


def nearest_option(name: str, known: Iterable[str]) -> str:
    """A stricter `did_you_mean`, for flags and recipe keys: among so many names, most words loosely resemble one."""
    by_word = {option.lstrip("-"): option for option in known}
    matches = difflib.get_close_matches(name.lstrip("-").lower(), by_word, n=1, cutoff=0.75)
    return f"; did you mean {by_word[matches[0]]}?" if matches else ""
