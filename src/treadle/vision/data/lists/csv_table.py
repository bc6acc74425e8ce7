"""Parses a CSV list of images, tolerating what hand editing and spreadsheets do to it."""

import csv
import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from treadle.errors import InputError, join_or
from treadle.vision.data import names
from treadle.vision.data.lists import split_columns
from treadle.vision.data.reading import Reading

SUFFIXES = (".csv", ".tsv")
# Headings of the path and label columns, as `names.heading_key` normalizes them. Earlier ones are preferred.
PATHS = ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "imageid", "id")
LABELS = ("label", "labels", "class", "classname", "category", "target")
_SEPARATORS = ",;\t|"
_TOP_LINES = 50
"""How many lines are searched for the header, and how many rows are sampled to recognise a split column."""


class Layout(NamedTuple):
    separator: str
    skip_lines: int
    path_column: int
    label_column: int
    column_count: int
    header: tuple[str, ...] = ()

    @property
    def headings(self) -> list[str]:
        return list(map(names.heading_key, self.header))


@dataclass(frozen=True)
class Table:
    """The parsed columns of a CSV list, with each row's line number. A path or a label may be empty."""

    source: Path
    layout: Layout
    lines: list[int]
    paths: list[str]
    labels: list[str]
    split_candidates: list[tuple[str, list[str]]]
    """The heading and the cells of each column that may assign rows to sets."""

    def where(self, row: int) -> str:
        return f"{self.source}, line {self.lines[row]}"

    def quoted_rows(self, rows: Collection[int]) -> set[int]:
        """Return those of `rows` whose label is written in quotes."""
        lines, result = list(_lines(self.source)) if rows else [], set()
        for row in rows:
            label, line = self.labels[row], lines[self.lines[row] - 1]
            # The csv module does not report quoting, so append "!" inside the quotes and see if the label changes.
            cells = _cells(line.replace(f'"{label}"', f'"{label}!"'), self.layout.separator)
            if cells[self.layout.label_column :][:1] == [f"{label}!"]:
                result.add(row)
        return result

    def image_paths(self, rows: Sequence[int]) -> list[str]:
        """Return the rows' image paths, resolved from the list's folder."""
        paths = [self.paths[row].replace("\\", "/") for row in rows]
        paths = [os.path.expanduser(path) if path[:1] == "~" else path for path in paths]  # noqa: PTH111
        paths = [path if os.path.splitext(path)[1] else f"{path}.jpg" for path in paths]  # noqa: PTH122
        stem = self.source.stem
        bases = [self.source.parent / name for name in ("", stem, f"{stem}_images", "images")]
        # If none of the first 20 images is in that folder, try a subfolder such as images/.
        base = next((base for base in bases if any(os.path.isfile(base / path) for path in paths[:20])), bases[0])  # noqa: PTH113
        prefix = os.path.join(base, "")  # noqa: PTH118
        return [path if path[:1] == "/" else prefix + path for path in paths]


def detect_layout(source: Path, errors: str = "strict", reading: Reading | None = None) -> Layout | None:
    """Find the separator and the header. If a row with an image comes first, assume two columns: path and label."""
    earlier_lines: list[str] = []
    paths = [names.heading_key(reading.path_column)] if reading and reading.path_column else PATHS
    labels = [names.heading_key(reading.label_columns[0])] if reading and reading.label_columns else LABELS
    for number, line in enumerate(itertools.islice(_lines(source, errors), _TOP_LINES)):
        for separator in _SEPARATORS:
            cells = _cells(line[:10_000], separator)
            headings = list(map(names.heading_key, cells))
            path = next((headings.index(word) for word in paths if word in headings), None)
            label = next((headings.index(word) for word in labels if word in headings), None)
            if path is not None and label is not None:
                return Layout(separator, number + 1, path, label, len(cells), tuple(cells))
            filled = [column for column, cell in enumerate(cells) if cell]
            images = [column for column in filled if names.is_image(cells[column])]
            if len(filled) == 2 and images:
                # Give up if there is an unrecognised two-column header, because the other column may not be a label.
                above = [other.strip(f" \r\n{separator}") for other in earlier_lines]
                if any(other.count(separator) == 1 for other in above):
                    return None
                # An earlier line that names an image is a malformed row, not a title. Start there, to report it.
                listed = (any(names.is_image(cell.strip(' "')) for cell in other.split(separator)) for other in above)
                first = next(itertools.compress(itertools.count(), listed), number)
                return Layout(separator, first, images[0], sum(filled) - images[0], len(cells))
        earlier_lines.append(line)
    return None


def read(source: Path, limit: int | None = None, *, strict: bool = True, reading: Reading | None = None) -> Table:
    """Parse up to `limit` rows. `strict=False` tolerates invalid UTF-8, and rows with more cells than the header."""
    errors = "strict" if strict else "replace"
    if (layout := detect_layout(source, errors, reading)) is None:
        path, label = join_or(PATHS[:1] + PATHS[4:7]), join_or(LABELS[:1] + LABELS[2:])
        raise InputError(f"{source} needs a header with a column named {path}, and one named {label}")
    rows = itertools.islice(_rows(source, layout, errors), limit)
    first = list(itertools.islice(rows, _TOP_LINES))
    candidates: dict[int, list[str]] = {
        index: []
        for index, heading in enumerate(layout.header)
        if index not in (layout.path_column, layout.label_column)
        and split_columns.is_candidate(heading, [cells[index].strip() for _, cells in first])
    }
    lines, paths, labels = [], [], []
    for line, cells in itertools.chain(first, rows):
        if strict and len(cells) > layout.column_count and "".join(cells[layout.column_count :]).strip():
            raise InputError(
                f"{source}, line {line}: there are more than {layout.column_count} cells; "
                f"put quotes around one that holds {layout.separator!r}"
            )
        path, label = cells[layout.path_column].strip(), cells[layout.label_column].strip()
        if "\n" in (both := path + label) or "\r" in both:
            raise InputError(f"{source}, line {line}: a cell runs on to the next line; is a quote left open?")
        lines.append(line)
        paths.append(path)
        labels.append(label)
        for index, column in candidates.items():
            column.append(cells[index].strip())
    # A spreadsheet may have saved the class 3 as 3.0.
    clean = {label: re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFC", label)) for label in set(labels)}
    columns = [(layout.header[index], column) for index, column in candidates.items()]
    return Table(source, layout, lines, paths, [clean[label] for label in labels], columns)


def _rows(source: Path, layout: Layout, errors: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is neither empty nor a `#` comment."""
    lines = itertools.islice(_lines(source, errors), layout.skip_lines, None)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    line = layout.skip_lines + 1
    try:
        for cells in reader:
            if len(cells) < layout.column_count:
                cells.extend([""] * (layout.column_count - len(cells)))
            first = cells[0].strip()
            is_comment = first[:1] == "#" and not names.is_image(cells[layout.path_column].strip())
            if not is_comment and (first or "".join(cells).strip()):
                yield line, cells
            line = layout.skip_lines + reader.line_num + 1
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
