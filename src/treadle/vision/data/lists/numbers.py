"""Reads cells as numbers or as 0/1 flags, in the spellings of spreadsheets in any locale."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data.tables.table import Cell

FLAGS = {
    **dict.fromkeys(("1", "1.0", "1.00", "1,0", "1,00", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "0.00", "0,0", "0,00", "false", "f", "no", "n", ""), False),
}
_MAX_MAGNITUDE = 1e30
"""Models compute in float32, which ends at 3e38."""
# For each decimal mark, a number whose whole part may be grouped in thousands by the other mark or by spaces.
_NUMBERS = {
    mark: re.compile(rf"[-+]?(?=\{mark}?\d)([1-9]\d{{0,2}}([{other} ']\d{{3}})+|\d*)(\{mark}\d*)?(e[-+]?\d+)?", re.I)
    for mark, other in (".,", ",.")
}
_Where = Callable[[int], str]


def are_flags(cells: Iterable[Cell]) -> bool:
    distinct = set(cells)
    return distinct - {""} == {"1", "-1"} or all(isinstance(x, str) and _flag(x) is not None for x in distinct)


def parse_flags(cells: Sequence[str], heading: str, where: _Where, *, zero: str | None) -> NDArray[np.uint8]:
    """Return a column of 0 and 1. `zero` is what else means 0: an empty cell or -1."""
    values = {cell: False if cell == zero else _flag(cell) if cell else None for cell in dict.fromkeys(cells)}
    for cell in (cell for cell, value in values.items() if value is None):
        advice = "use 0 or 1" + ", or add --task regression to predict numbers" * is_number(cell)
        raise InputError(f"{where(cells.index(cell))}: {heading} is {repr(cell) if cell else 'empty'}; {advice}")
    return np.fromiter(map(values.__getitem__, cells), np.uint8, len(cells))


def is_number(cell: Cell) -> bool:
    return isinstance(cell, str) and any(pattern.fullmatch(_plain(cell)) for pattern in _NUMBERS.values())


def decimal_mark(cells: Sequence[str], heading: str, where: _Where, separator: str) -> str:
    """Return a column's decimal mark. `1,234` alone is ambiguous, so some other cell must show which one it is."""
    fits = {cell: [mark for mark, x in _NUMBERS.items() if x.fullmatch(_plain(cell))] for cell in dict.fromkeys(cells)}
    if decisive := next((marks[0] for marks in fits.values() if len(marks) == 1), None):
        return decisive
    # A point is the usual decimal mark. It is in doubt only where a spreadsheet might be grouping whole numbers.
    may_group = separator == ";" and any(cell.lstrip("-").isdigit() for cell in fits)
    for cell in (cell for cell, marks in fits.items() if marks and ("," in cell or ("." in cell and may_group))):
        whole, decimal = re.sub("[.,]", "", cell), cell.replace(",", ".") + "0"
        raise InputError(
            f"{where(cells.index(cell))}: {heading} is {cell}, which is ambiguous; write {whole} or {decimal}"
        )
    return "."


def parse_numbers(cells: Sequence[str], heading: str, where: _Where, mark: str) -> NDArray[np.float64]:
    values = {}
    for cell in dict.fromkeys(cells):
        values[cell] = value = _number(cell, mark)
        if not abs(value) <= _MAX_MAGNITUDE:
            problem = f"is {cell!r}, which is not a plain number" if cell else "is empty; fill it in or remove the row"
            if is_number(cell):
                other = f"but other rows have {mark!r} as their decimal mark"
                problem = f"is {cell}, {other if math.isnan(value) else f'which is beyond {_MAX_MAGNITUDE:g}'}"
            raise InputError(f"{where(cells.index(cell))}: {heading} {problem}")
    return np.fromiter(map(values.__getitem__, cells), np.float64, len(cells))


def whole_numbers(cells: Collection[str]) -> list[int] | None:
    """Return the cells' values if all are written as integers."""
    return [int(_plain(x)) for x in cells] if all(re.fullmatch(r"[-+]?\d{1,30}", _plain(x)) for x in cells) else None


def _number(cell: str, mark: str) -> float:
    if not _NUMBERS[mark].fullmatch(text := _plain(cell)):
        return math.nan
    return float(re.sub("[, ']" if mark == "." else "[. ']", "", text).replace(",", "."))


def _flag(cell: str) -> bool | None:
    if (value := FLAGS.get(cell.lower())) is None and (number := _number(cell, "." if "." in cell else ",")) in (0, 1):
        return bool(number)
    return value


def _plain(cell: str) -> str:
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
