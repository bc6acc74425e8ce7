"""The columns that put a list's rows in sets: one that names them, as `split` does, or flags such as `is_valid`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from treadle.errors import InputError
from treadle.vision.data import names

# By the letters of a heading. Earlier ones are preferred.
PLAIN = ("split", "set", "subset", "dataset")
_CERTAIN = (*PLAIN, "partition")
_LIKELY = ("usage", "phase", "stage", "mode", "fold")
"""These may be about something else, as the phase of a cell is."""
_FLAG = re.compile(r"^(is|in|for|usefor)?(train|training|val|valid|validation|dev|test|testing)(image|img|set|data)?$")
_TRUTH = {
    **dict.fromkeys(("1", "1.0", "1.00", "1,0", "1,00", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "0.00", "0,0", "0,00", "false", "f", "no", "n", ""), False),
}
_ALIASES = {"publictest": "val", "privatetest": "test"}
_KINDS = {word: words[0] for words in (names.TRAINING, names.VALIDATION, names.TEST) for word in words} | {"": "train"}

_Column = tuple[str, Sequence[str]]
_Where = Callable[[int], str]


def may_be_one(heading: str, first_cells: Sequence[str]) -> bool:
    letters = names.heading(heading)
    return letters in _CERTAIN + _LIKELY or bool(_FLAG.fullmatch(letters)) or any(map(_set_named, first_cells))


def marks(columns: Sequence[_Column], where: _Where) -> Sequence[str] | None:
    """Return each row's set, as a word of `names.SETS` or empty, or None if no column gives it."""
    certain = [column for word in _CERTAIN for column in columns if names.heading(column[0]) == word][:1]
    found = [(column[0], _named(column, where)) for column in certain or filter(_names_sets, columns)]
    if flags := list(filter(_is_flag, columns)):
        _check_flags(flags, where)
        if not found:
            return _flagged(flags, where)
        for heading, cells in flags:
            kind = _kind_flagged(heading)
            for row, (cell, mark) in enumerate(zip(cells, found[0][1], strict=True)):
                if _TRUTH[cell.lower()] and _KINDS[mark] != kind and "train" in (kind, _KINDS[mark]):
                    raise _disagreement(where(row), found[0][0], heading)
    for heading, others in found[1:]:
        for row, (mark, other) in enumerate(zip(found[0][1], others, strict=True)):
            if _KINDS[mark] != _KINDS[other]:
                raise _disagreement(where(row), found[0][0], heading)
    return found[0][1] if found else None


def _set_named(cell: str) -> str | None:
    words = [word for word in names.words(_ALIASES.get(names.heading(cell), cell)) if word not in ("set", "data")]
    return words[0] if len(words) == 1 and words[0] in names.SETS and not names.is_image(cell) else None


def _names_sets(column: _Column) -> bool:
    """Under any heading, most cells must name a set, and both sides of the split must be there."""
    kinds: Counter[str | None] = Counter()
    for cell, count in Counter(filter(None, column[1])).items():
        kinds[(word := _set_named(cell)) and _KINDS[word]] += count
    if 2 * kinds.pop(None, 0) >= sum(map(bool, column[1])):
        return False
    return names.heading(column[0]) in _LIKELY or ("train" in kinds and len(kinds) > 1)


def _named(column: _Column, where: _Where) -> list[str]:
    words = {}
    for cell in dict.fromkeys(column[1]):
        if (word := cell and _set_named(cell)) is None:
            raise InputError(
                f"{where(column[1].index(cell))}: {cell!r} is not a set; "
                f"use train, val or test, or rename the column {column[0]}"
            )
        words[cell] = word
    return [words[cell] for cell in column[1]]


def _is_flag(column: _Column) -> bool:
    """A bare `train` may be the vehicle, and `test` a result, so those count only if they look like a split."""
    if not (match := _FLAG.fullmatch(names.heading(column[0]))):
        return False
    if match[1]:
        return True
    truths = [_TRUTH.get(cell.lower()) for cell in column[1]]
    return None not in truths and (2 * truths.count(True) > len(truths)) == (_KINDS[match[2]] == "train")


def _kind_flagged(heading: str) -> str:
    return _KINDS[_FLAG.sub(r"\2", names.heading(heading))]


def _check_flags(flags: Sequence[_Column], where: _Where) -> None:
    if [names.heading(heading) for heading, _ in flags] == ["test"]:
        raise InputError(
            f"{where(0)}: the column {flags[0][0]} may hold a test's result; "
            "rename it is_test if it marks the test set, or else give it another name"
        )
    for heading, cells in flags:
        for cell in dict.fromkeys(cells):
            if cell.lower() not in _TRUTH:
                raise InputError(f"{where(cells.index(cell))}: {heading} is {cell!r}; use true or false, or 1 or 0")


def _flagged(flags: Sequence[_Column], where: _Where) -> list[str]:
    """A row without a flag is for training or, if training has its own flag, in the held-out set that has none."""
    kinds = {heading: _kind_flagged(heading) for heading, _ in flags}
    rest = next((kind for kind in ("train", "test", "val") if kind not in kinds.values()), None)
    rows, found = list(zip(*(cells for _, cells in flags), strict=True)), {}
    for cells, count in Counter(rows).items():
        raised = [heading for (heading, _), cell in zip(flags, cells, strict=True) if _TRUTH[cell.lower()]]
        if rivals := [heading for heading in raised if kinds[heading] != kinds[raised[0]]]:
            raise _disagreement(where(rows.index(cells)), raised[0], rivals[0])
        if not (kind := kinds[raised[0]] if raised else rest):
            raise InputError(f"{where(rows.index(cells))}: the row is in no set; make one of {', '.join(kinds)} true")
        if raised and names.heading(raised[0]) == "isvalid" and len(rows) > count > len(rows) / 2:
            raise InputError(
                f"{where(rows.index(cells))}: {raised[0]} is true in most rows, so it may mean usable; "
                "rename it is_val if it marks the validation set, or else remove it"
            )
        found[cells] = kind
    return [found[cells] for cells in rows]


def _disagreement(where: str, first: str, second: str) -> InputError:
    return InputError(f"{where}: the columns {first} and {second} give different sets; keep one of them")
