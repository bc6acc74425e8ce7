"""The errors that treadle raises on purpose, and the wording that they share."""

import difflib
import re
from collections.abc import Iterable

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")


class InputError(ValueError):
    """An option, file or folder cannot be used. The message is one line that names the cause."""


class DimensionError(InputError):
    """Sizes or counts do not fit together."""


class UnsupportedError(InputError, NotImplementedError):
    """An option or a kind of model is refused, because it cannot be honoured."""


def either(choices: Iterable[object]) -> str:
    """Return `1, 2 or 4`."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def inert(cell: str, guard: str) -> str:
    """Put `guard` before a CSV cell that a spreadsheet would take for a formula."""
    return guard + cell if _FORMULA.match(cell) and not re.fullmatch(r"[-+]?[\d.]+", cell) else cell


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a clause that suggests the known name most like `name`, or nothing if none is close."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {matches[0]}?" if matches else ""
