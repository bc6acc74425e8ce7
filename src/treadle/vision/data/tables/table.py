"""`Table`: the headings and cells of a list of images, whatever its file's format."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.vision.data import names
from treadle.vision.data.dataset import ShardItem

# Headings of the path and label columns, as `names.heading_key` normalizes them. Earlier ones are preferred.
PATHS = ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "imageid", "id")
LABELS = ("label", "labels", "class", "classname", "category", "target", "tags", "classes", "choice")
MAX_COLUMNS = 50_000

Cell = str | tuple[str, ...]
"""Text without surrounding spaces, or the items of a list. A missing value is the empty string."""


@dataclass(frozen=True)
class Table:
    source: Path
    header: tuple[str, ...]
    columns: Sequence[Sequence[Cell]]
    where: Callable[[int], str]
    """Names a row's file and line, for messages."""
    quoted: Callable[[Collection[tuple[int, str]]], set[int]] = lambda cells: {r for r, x in cells if x != "nan"}
    """Given rows with one cell of each, returns the rows where the file marks that cell as text, as quotes do."""
    images: Mapping[int, Callable[[], Sequence[str | ShardItem]]] = field(default_factory=dict)
    """For each column that holds the images themselves, a function that returns them."""
    has_header: bool = True
    """If False, the columns are headed 1, 2 and so on."""
    separator: str = ""
    in_progress: bool = False
    """Whether this comes from a labelling tool, so that images without a label are to be expected."""
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    @property
    def keys(self) -> list[str]:
        return list(map(names.heading_key, self.header))

    def find(self, heading: str) -> int | None:
        """Return the column with this heading. Without an exact match, case, spaces and punctuation are ignored."""
        for key in (str.strip, names.casefold, names.heading_key):
            if key(heading) and (found := [i for i, other in enumerate(self.header) if key(other) == key(heading)]):
                if any(self.columns[i] != self.columns[found[0]] for i in found[1:]):
                    raise InputError(f"{self.source} has {len(found)} columns named {heading}; rename all but one")
                return found[0]
        return None

    def first_of(self, keys: Iterable[str], among: Collection[int] | None = None) -> int | None:
        """Return the column whose heading's key comes first in `keys`."""
        own = [key if among is None or index in among else "" for index, key in enumerate(self.keys)]
        return next((self.find(self.header[own.index(key)]) for key in keys if key in own), None)

    def text(self, column: int) -> list[str]:
        return [cell if isinstance(cell, str) else ";".join(cell) for cell in self.columns[column]]

    def with_columns(self, columns: Sequence[int]) -> "Table":
        header, cells = tuple(self.header[i] for i in columns), [self.columns[i] for i in columns]
        images = {new: self.images[old] for new, old in enumerate(columns) if old in self.images}
        return replace(self, header=header, columns=cells, images=images)

    def with_rows(self, rows: Sequence[int]) -> "Table":
        """Keep these rows, which are in rising order."""
        if len(rows) == len(self):
            return self

        def quoted(cells: Collection[tuple[int, str]]) -> set[int]:
            found = self.quoted([(rows[row], cell) for row, cell in cells])
            return {row for row, _ in cells if rows[row] in found}

        def selected(read: Callable[[], Sequence[str | ShardItem]]) -> Callable[[], list[str | ShardItem]]:
            return lambda: list(map(read().__getitem__, rows))

        images = {column: selected(read) for column, read in self.images.items()}
        columns = [[column[row] for row in rows] for column in self.columns]
        return replace(self, columns=columns, where=lambda row: self.where(rows[row]), quoted=quoted, images=images)


def from_records(source: Path, records: Iterable[Mapping[Any, Any]], where: Callable[[int], str]) -> Table:
    """Make a table from one mapping for each row. Keys that differ only in case or outer spaces are one column."""
    header: dict[str, str] = {}
    columns: dict[str, list[Cell]] = {}
    count = 0
    for count, record in enumerate(records, 1):
        own: dict[str, Cell] = {}
        for heading, value in record.items():
            key = names.casefold(text := str(heading).strip())
            own[text if key in own else key] = to_cell(value)
            header.setdefault(next(reversed(own)), text)
        if len(header) > max(100, 10 * len(own)):  # Otherwise a new key in each row would take quadratic memory.
            raise InputError(f"{where(count - 1)}: the rows have too few of their keys in common to be a table")
        for key in header:
            if key not in columns:
                columns[key] = [""] * (count - 1)
            columns[key].append(own.get(key, ""))
    return Table(source, tuple(header.values()), list(columns.values()), where)


def to_cell(value: Any) -> Cell:
    return tuple(filter(None, map(_text, value))) if isinstance(value, (list, tuple)) else _text(value)


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, default=str) if isinstance(value, (dict, list, tuple)) else str(value).strip()
