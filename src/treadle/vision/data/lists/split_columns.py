"""Assigns a list's rows to sets, by a column of set names such as `split` or by boolean columns such as `is_valid`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from treadle.errors import InputError, join_or
from treadle.vision.data import names
from treadle.vision.data.lists.numbers import FLAGS
from treadle.vision.data.tables.table import Cell

# Column headings, as `names.heading_key` normalizes them. Earlier ones are preferred.
LEGACY_HEADINGS = ("split", "set", "subset", "dataset")
_SPLIT_HEADINGS = (*LEGACY_HEADINGS, "partition")
_AMBIGUOUS_HEADINGS = ("usage", "phase", "stage", "mode", "fold")
"""Headings that count only if most cells name a set, because `phase`, say, may be a biological phase."""
_FLAG = re.compile(r"^(is|in|for|usefor)?(train|training|val|valid|validation|dev|test|testing)(image|img|set|data)?$")
_SAMPLE = 50
_ALIASES = {"publictest": "val", "privatetest": "test"}
_CANONICAL = {word: words[0] for words in ((*names.TRAINING, ""), names.VALIDATION, names.TEST) for word in words}

_Column = tuple[str, Sequence[str]]
_Where = Callable[[int], str]


def is_candidate(heading: str, cells: Sequence[Cell]) -> bool:
    key, first_cells = names.heading_key(heading), set(map(str, cells[:_SAMPLE]))
    if key == "dataset" and not any(map(_set_word, map(str, set(cells)))):
        return False  # It names the collection that each image came from.
    return key in _SPLIT_HEADINGS + _AMBIGUOUS_HEADINGS or any((_FLAG.fullmatch(key), *map(_set_word, first_cells)))


def assigns_sets(heading: str, cells: Sequence[str]) -> bool:
    if not is_candidate(heading, cells):
        return False
    return (
        names.heading_key(heading) in _SPLIT_HEADINGS or _has_set_names((heading, cells)) or _is_flag((heading, cells))
    )


def row_sets(columns: Sequence[_Column], where: _Where) -> Sequence[str] | None:
    """Return each row's set name (one of `names.SETS`, or "" for a blank cell), or None if no column assigns sets."""
    split = [column for word in _SPLIT_HEADINGS for column in columns if names.heading_key(column[0]) == word][:1]
    parsed = [(column[0], _parse_set_names(column, where)) for column in split or filter(_has_set_names, columns)]
    if flags := list(filter(_is_flag, columns)):
        _check_flags(flags, where)
        if not parsed:
            return _parse_flags(flags, where)
        for heading, cells in flags:
            flagged = _flag_set(heading)
            for row, (cell, word) in enumerate(zip(cells, parsed[0][1], strict=True)):
                if FLAGS[cell.lower()] and _CANONICAL[word] != flagged and "train" in (flagged, _CANONICAL[word]):
                    raise _conflict(where(row), parsed[0][0], heading)
    for heading, others in parsed[1:]:
        for row, (word, other) in enumerate(zip(parsed[0][1], others, strict=True)):
            if _CANONICAL[word] != _CANONICAL[other]:
                raise _conflict(where(row), parsed[0][0], heading)
    return parsed[0][1] if parsed else None


def _set_word(cell: str) -> str | None:
    words = [word for word in names.words(_ALIASES.get(names.heading_key(cell), cell)) if word not in ("set", "data")]
    return words[0] if len(words) == 1 and words[0] in names.SETS and not names.is_image(cell) else None


def _has_set_names(column: _Column) -> bool:
    """Whether most cells name a set, and either the heading suggests a split or both train and another set occur."""
    counts: Counter[str | None] = Counter()
    for cell, count in Counter(filter(None, column[1])).items():
        counts[(word := _set_word(cell)) and _CANONICAL[word]] += count
    if 2 * counts.pop(None, 0) >= sum(map(bool, column[1])):
        return False
    return names.heading_key(column[0]) in _AMBIGUOUS_HEADINGS or ("train" in counts and len(counts) > 1)


def _parse_set_names(column: _Column, where: _Where) -> list[str]:
    words = {}
    for cell in dict.fromkeys(column[1]):
        if (word := cell and _set_word(cell)) is None:
            raise InputError(
                f"{where(column[1].index(cell))}: {cell!r} is not a set; "
                f"use train, val or test, or rename the column {column[0]}"
            )
        words[cell] = word
    return [words[cell] for cell in column[1]]


def _is_flag(column: _Column) -> bool:
    """Whether a column, such as `is_valid`, marks the rows of one set with booleans.

    `train` may mean the vehicle and `test` a result. So without a prefix such as `is_`, the cells must be boolean, and
    mostly true for training or mostly false for another set.
    """
    if not (match := _FLAG.fullmatch(names.heading_key(column[0]))):
        return False
    if match[1]:
        return True
    values = [FLAGS.get(cell.lower()) for cell in column[1]]
    return None not in values and (2 * values.count(True) > len(values)) == (_CANONICAL[match[2]] == "train")


def _flag_set(heading: str) -> str:
    return _CANONICAL[_FLAG.sub(r"\2", names.heading_key(heading))]


def _check_flags(flags: Sequence[_Column], where: _Where) -> None:
    if [names.heading_key(heading) for heading, _ in flags] == ["test"]:
        raise InputError(
            f"{where(0)}: the column {flags[0][0]} may hold a test's result; "
            "rename it is_test if it marks the test set, or else give it another name"
        )
    for heading, cells in flags:
        for cell in dict.fromkeys(cells):
            if cell.lower() not in FLAGS:
                raise InputError(f"{where(cells.index(cell))}: {heading} is {cell!r}; use true or false, or 1 or 0")


def _parse_flags(flags: Sequence[_Column], where: _Where) -> list[str]:
    """Return each row's set. An unflagged row goes to the first of train, test and val that has no flag column."""
    flag_sets = {heading: _flag_set(heading) for heading, _ in flags}
    default = next((name for name in ("train", "test", "val") if name not in flag_sets.values()), None)
    rows, by_cells = list(zip(*(cells for _, cells in flags), strict=True)), {}
    for cells, count in Counter(rows).items():
        true_flags = [heading for (heading, _), cell in zip(flags, cells, strict=True) if FLAGS[cell.lower()]]
        if conflicts := [heading for heading in true_flags if flag_sets[heading] != flag_sets[true_flags[0]]]:
            raise _conflict(where(rows.index(cells)), true_flags[0], conflicts[0])
        if not (name := flag_sets[true_flags[0]] if true_flags else default):
            raise InputError(f"{where(rows.index(cells))}: the row is in no set; set {join_or(flag_sets)} to true")
        if true_flags and names.heading_key(true_flags[0]) == "isvalid" and len(rows) > count > len(rows) / 2:
            raise InputError(
                f"{where(rows.index(cells))}: {true_flags[0]} is true in most rows, so it may mean usable; "
                "rename it is_val if it marks the validation set, or else remove it"
            )
        by_cells[cells] = name
    return [by_cells[cells] for cells in rows]


def _conflict(where: str, first: str, second: str) -> InputError:
    return InputError(f"{where}: the columns {first} and {second} give different sets; keep one of them")
