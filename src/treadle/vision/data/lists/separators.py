"""Detects cells that hold several names, as in `miner rust` or `['sea', 'sky']`, and splits them."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from treadle.vision.data.tables.table import Cell, to_cell

_STRONG = ";|,"
"""Characters that are seldom a part of a name. Earlier ones are preferred."""
_WEAK = "+&/ "
_BRACKETS = re.compile(r"""\[.*\]|\((['"].*)?\)|\{['"][^:]*\}""", re.S)
_MIN_COMPOUNDS = 3


class Evidence(NamedTuple):
    separator: str
    example: str
    certain: bool


def parse_lists(cells: Sequence[Cell]) -> Sequence[Cell]:
    """If every cell is a list as Python, NumPy or JSON prints it, return the lists."""
    distinct = {cell for cell in cells if cell}
    if not all(isinstance(cell, str) and _BRACKETS.fullmatch(cell) for cell in distinct):
        return cells
    parsed: dict[Cell, Cell] = {cell: _parse_list(str(cell)) for cell in distinct}
    return [parsed.get(cell, cell) for cell in cells]


def find(cells: Collection[str], *, plural: bool = False) -> Evidence | None:
    """Return the evidence, if any, that these distinct cells hold several names. `plural`: the heading is `tags`.

    `golden retriever` beside `labrador retriever`, and `hot dog` beside `dog`, are no evidence. `miner rust` beside
    `miner` and `rust` is some, but so is `water bottle` beside `water` and `bottle`, so it takes several to be certain.
    """
    for separator in filter("".join(cells).__contains__, _STRONG + _WEAK):
        if separator in _STRONG and (usual := _outnumbering(separator, cells)):
            return usual
        parts = {cell: _split(cell, separator) for cell in sorted(cells)}
        compounds = {cell: own for cell, own in parts.items() if len(own) > 1}
        uses = Counter(part for own in parts.values() for part in set(own))
        alone = {own[0] for own in parts.values() if len(own) == 1}
        made_of_names = [cell for cell, own in compounds.items() if alone.issuperset(own)]
        if separator in _STRONG:
            shared = [cell for cell, own in compounds.items() if any(uses[part] > 1 for part in own)]
            doubtful = made_of_names or (shared if separator == "," else list(compounds))
            certain = bool(made_of_names) and 2 * len(shared) > len(compounds)
        else:
            recurring = [x for x, own in compounds.items() if alone & set(own) and all(uses[part] > 1 for part in own)]
            # Combinations of a few labels outnumber the labels, and some are others with one label more.
            sets = set(map(frozenset, parts.values())) if len(uses) < len(parts) else set()
            extended = [cell for cell, own in compounds.items() if any(frozenset(own) - {x} in sets for x in own)]
            doubtful = made_of_names or recurring or extended * (len(extended) >= _MIN_COMPOUNDS)
            certain = len(made_of_names) >= max(_MIN_COMPOUNDS, len(compounds) / 2)
        if plural and compounds and separator in (*_STRONG, " "):
            return Evidence(separator, next(iter(compounds)), separator != " " or bool(doubtful))
        if doubtful:
            return Evidence(separator, doubtful[0], certain)
    return None


def choose(cells: Collection[str], known: Collection[str]) -> str:
    """Return the separator of cells that are said to hold several names, or "" if each holds just one."""
    if not (unknown := [cell for cell in cells if cell not in known]):
        return ""
    if strong := next((separator for separator in _STRONG if any(separator in cell for cell in unknown)), None):
        return usual.separator if (usual := _outnumbering(strong, cells)) else strong
    if evidence := find({*cells, *known}):
        return evidence.separator
    words = Counter(word for cell in {*cells, *known} for word in set(cell.split()))
    return " " if any(count > 1 and word in cells for word, count in words.items()) else ""


def split_all(cells: Collection[Cell], separator: str, known: Collection[str]) -> dict[Cell, tuple[str, ...]]:
    """Map each cell to its names. One that was typed with another separator is split too, if its parts are names."""
    parts = {
        cell: cell if isinstance(cell, tuple) else (cell,) if cell in known else _split(cell, separator)
        for cell in cells
    }
    found = {*known, *(name for own in parts.values() for name in own)}

    def split_again(name: str) -> tuple[str, ...]:
        attempts = (_split(name, other) for other in _STRONG if separator and name not in known)
        return next((own for own in attempts if own not in ((), (name,)) and found.issuperset(own)), (name,))

    return {cell: tuple(x for name in own for x in split_again(name)) for cell, own in parts.items()}


def _outnumbering(separator: str, cells: Collection[str]) -> Evidence | None:
    """Return another separator that is certain and in more cells. One stray comma must not change how all are read."""
    others = [cell for cell in cells if separator not in cell]
    usual = find(others)
    is_usual = usual and usual.certain and sum(usual.separator in cell for cell in others) > len(cells) - len(others)
    return usual if is_usual else None


def _split(cell: str, separator: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cell.split(separator.strip() or None) if separator else [cell])))


def _parse_list(cell: str) -> Cell:
    with suppress(ValueError, RecursionError):
        return to_cell(json.loads(cell))
    if quoted := re.findall(r"""'([^']*)'|"([^"]*)\"""", cell):
        return to_cell([single or double for single, double in quoted])
    return _split(cell[1:-1], "," if "," in cell or re.search("[a-df-z]", cell, re.I) else " ")
