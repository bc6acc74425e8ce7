"""Parses a CSV list of images, as people type it and spreadsheets save it."""

import csv
import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from treadle.errors import InputError, either
from treadle.vision.data import names
from treadle.vision.data.lists import split_columns

SUFFIXES = (".csv", ".tsv")
# By the letters of a heading. Earlier ones are preferred.
PATH = ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "imageid", "id")
LABEL = ("label", "labels", "class", "classname", "category", "target")
_SEPARATORS = ",;\t|"
_TOP_LINES = 50
"""The header is looked for in these."""


class Layout(NamedTuple):
    separator: str
    lines_above: int
    path: int
    label: int
    columns: int
    header: tuple[str, ...] = ()

    @property
    def headings(self) -> list[str]:
        return list(map(names.heading, self.header))


@dataclass(frozen=True)
class Table:
    """The columns of a list. A path or a label may be empty."""

    source: Path
    layout: Layout
    lines: list[int]
    paths: list[str]
    labels: list[str]
    others: list[tuple[str, list[str]]]
    """The heading and the cells of each column that may give the rows' sets."""

    def where(self, row: int) -> str:
        return f"{self.source}, line {self.lines[row]}"

    def quoted(self, rows: Collection[int]) -> set[int]:
        """Return those of the rows whose label is in quotes."""
        lines, found = list(_lines(self.source)) if rows else [], set()
        for row in rows:
            label, line = self.labels[row], lines[self.lines[row] - 1]
            # The csv module does not tell, so mark the quoted text and see which cell has changed.
            cells = _cells(line.replace(f'"{label}"', f'"{label}!"'), self.layout.separator)
            if cells[self.layout.label :][:1] == [f"{label}!"]:
                found.add(row)
        return found

    def files(self, rows: Sequence[int]) -> list[str]:
        """Paths start at the list's folder or, where that has none of the first few, at a folder beside the list."""
        paths = [self.paths[row].replace("\\", "/") for row in rows]
        paths = [os.path.expanduser(path) if path[:1] == "~" else path for path in paths]  # noqa: PTH111
        stem = self.source.stem
        bases = [self.source.parent / name for name in ("", stem, f"{stem}_images", "images")]
        base = next((base for base in bases if any(os.path.isfile(base / path) for path in paths[:20])), bases[0])  # noqa: PTH113
        start = os.path.join(base, "")  # noqa: PTH118
        return [path if path[:1] == "/" else start + path for path in paths]


def layout_of(source: Path, errors: str = "strict") -> Layout | None:
    """Find the header or, if an image is listed before any, take the columns to be path and label."""
    top: list[str] = []
    for number, line in enumerate(itertools.islice(_lines(source, errors), _TOP_LINES)):
        for separator in _SEPARATORS:
            cells = _cells(line[:10_000], separator)
            headings = list(map(names.heading, cells))
            path, label = (
                next((headings.index(word) for word in choices if word in headings), None) for choices in (PATH, LABEL)
            )
            if path is not None and label is not None:
                return Layout(separator, number + 1, path, label, len(cells), tuple(cells))
            filled = [place for place, cell in enumerate(cells) if cell]
            images = [place for place in filled if names.is_image(cells[place])]
            if len(filled) == 2 and images:
                # Under a header that is not understood, the second column could be anything.
                above = [other.strip(f" \r\n{separator}") for other in top]
                if any(other.count(separator) == 1 for other in above):
                    return None
                # A faulty first row is not a title.
                listed = (any(names.is_image(cell.strip(' "')) for cell in other.split(separator)) for other in above)
                first = next(itertools.compress(itertools.count(), listed), number)
                return Layout(separator, first, images[0], sum(filled) - images[0], len(cells))
        top.append(line)
    return None


def read(source: Path, limit: int | None = None, *, strict: bool = True) -> Table:
    """Without `strict`, bytes that are not UTF-8 and cells beyond the header are let pass."""
    errors = "strict" if strict else "replace"
    if (layout := layout_of(source, errors)) is None:
        raise InputError(
            f"{source} needs a header with a column named {either(PATH[:1] + PATH[4:7])}, "
            f"and one named {either(LABEL[:1] + LABEL[2:])}"
        )
    rows = itertools.islice(_rows(source, layout, errors), limit)
    first = list(itertools.islice(rows, _TOP_LINES))
    others: dict[int, list[str]] = {
        place: []
        for place, heading in enumerate(layout.header)
        if place not in (layout.path, layout.label)
        and split_columns.may_be_one(heading, [cells[place].strip() for _, cells in first])
    }
    lines, paths, labels = [], [], []
    for line, cells in itertools.chain(first, rows):
        if strict and len(cells) > layout.columns and "".join(cells[layout.columns :]).strip():
            raise InputError(
                f"{source}, line {line}: there are more than {layout.columns} cells; "
                f"put quotes around one that holds {layout.separator!r}"
            )
        path, label = cells[layout.path].strip(), cells[layout.label].strip()
        if "\n" in (both := path + label) or "\r" in both:
            raise InputError(f"{source}, line {line}: a cell runs on to the next line; is a quote left open?")
        lines.append(line)
        paths.append(path)
        labels.append(label)
        for place, column in others.items():
            column.append(cells[place].strip())
    # A spreadsheet may have made 3.0 of the class 3.
    clean = {label: re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFC", label)) for label in set(labels)}
    columns = [(layout.header[place], column) for place, column in others.items()]
    return Table(source, layout, lines, paths, [clean[label] for label in labels], columns)


def _rows(source: Path, layout: Layout, errors: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the cells of each row that is neither empty nor a comment."""
    lines = itertools.islice(_lines(source, errors), layout.lines_above, None)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    line = layout.lines_above + 1
    try:
        for cells in reader:
            if len(cells) < layout.columns:
                cells.extend([""] * (layout.columns - len(cells)))
            first = cells[0].strip()
            if names.is_image(cells[layout.path].strip()) if first[:1] == "#" else first or "".join(cells).strip():
                yield line, cells
            line = layout.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}; is a quote left open?") from None


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _lines(source: Path, errors: str = "strict") -> Iterator[str]:
    try:
        with source.open(encoding="utf-8-sig", errors=errors, newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text; save it as CSV UTF-8") from None
