"""Parses a list whose cells are separated by commas, semicolons, tabs, bars or spaces, as people save and type them."""

import csv
import itertools
import statistics
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.errors import InputError
from treadle.vision.data import names
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables.table import LABELS, MAX_COLUMNS, PATHS, Cell, Table

_SEPARATORS = ",;\t|"
_SPACE = " "
_TOP_LINES = 50
"""How many lines are searched for the separator and the header."""
_MAX_LINE = 1_000_000
"""How many characters of each of those lines are looked at."""

_Rows = dict[int, list[str]]
"""The cells of the lines that are not empty, by the line's index."""


class _Layout(NamedTuple):
    separator: str
    skip_lines: int
    width: int
    header: tuple[str, ...] = ()
    path_first: bool = False
    """With spaces as separators: the words up to a row's first image extension are one path."""


def read(sources: Sequence[Path], reading: Reading, limit: int | None, *, strict: bool) -> Table:
    """Parse up to `limit` rows. `strict=False` tolerates invalid UTF-8, open quotes and surplus cells."""
    source = sources[0]
    layout = _detect_layout(list(itertools.islice(_lines(source, strict=strict), _TOP_LINES)), reading)
    if layout.width > MAX_COLUMNS:
        raise InputError(f"{source} has more than the {MAX_COLUMNS:,} columns that a list may have")
    lines: list[int] = []
    columns: list[list[Cell]] = [[] for _ in range(layout.width)]
    shared: dict[str, str] = {}  # Equal cells share one string, to save memory.
    for line, cells in itertools.islice(_rows(source, layout, strict=strict), limit):
        if strict and any(cells[layout.width :]):
            raise InputError(
                f"{source}, line {line}: there are more than {layout.width} cells; "
                f"put quotes around one that holds {layout.separator!r}"
            )
        lines.append(line)
        for column, cell in zip(columns, cells, strict=False):
            column.append(shared.setdefault(cell, cell))

    def quoted(cells: Collection[tuple[int, str]]) -> set[int]:
        text = list(_lines(source, strict=strict)) if cells else []

        def is_quoted(line: str, cell: str) -> bool:
            # The csv module does not report quoting, so append "!" inside the quotes and see if a bare copy remains.
            return cell not in _cells(line.replace(f'"{cell}"', f'"{cell}!"'), layout.separator)

        return {row for row, cell in cells if f'"{cell}"' in (line := text[lines[row] - 1]) and is_quoted(line, cell)}

    def where(row: int) -> str:
        return f"{source}, line {lines[row]}"

    header = layout.header or tuple(str(number + 1) for number in range(layout.width))
    return Table(source, header, columns, where, quoted, has_header=bool(layout.header), separator=layout.separator)


def _detect_layout(lines: Sequence[str], reading: Reading) -> _Layout:
    split = {
        separator: {n: cells for n, line in enumerate(lines) if any(cells := _cells(line[:_MAX_LINE], separator))}
        for separator in _SEPARATORS + _SPACE
    }
    separator = _choose_separator(split, reading)
    if not (rows := split[separator]):
        return _Layout(separator, 0, 1)
    listed = {number: cells for number, cells in rows.items() if _has_image(cells)}
    # With spaces, `my photo.jpg cat` has its path first, and `cat photo.jpg` has it last.
    path_first = separator == _SPACE and not all(names.is_image(cells[-1]) for cells in listed.values())
    number = _find_header(rows, reading)
    if path_first and number is not None and not set(PATHS).isdisjoint(map(names.heading_key, rows[number][1:])):
        path_first = names.heading_key(rows[number][0]) in PATHS[:-1]
    body = [_join_path(cells) if path_first else cells for cells in (listed or rows).values()]
    width = statistics.mode([len(cells) for cells in body if len(cells) > 1] or [1])
    if number is None and separator == _SPACE and not all(_is_columnar(cells, width) for cells in body):
        width = 2
    if number is None:
        number = _guess_header(rows, min(listed, default=None), width)
    if number is None:
        return _Layout(separator, _first_row(rows, min(listed, default=None), width), width, (), path_first)
    header = tuple(rows[number])
    if separator == _SPACE and len(header) == width - 1 > 1 and names.heading_key(header[0]) not in PATHS:
        header = ("path", *header)  # As in CelebA, only the attributes have headings.
    return _Layout(separator, number + 1, len(header), header, path_first)


def _choose_separator(split: dict[str, _Rows], reading: Reading) -> str:
    """Choose by the strongest evidence: a known header, then cells that name images, then rows of equal length."""

    def evidence(separator: str) -> tuple[bool, bool, int, int, int]:
        rows = split[separator]
        wide = [cells for cells in rows.values() if len(cells) > 1]
        images = [cell for cells in wide for cell in cells if names.is_image(cell)]
        width = statistics.mode(map(len, wide)) if wide else 0
        regular = sum(len(cells) == width for cells in wide)
        if separator == _SPACE:  # Titles, file names and labels have spaces too, so it loses to any other evidence.
            paths_only = (_has_image(cells[-1:]) for cells in rows.values())
            has_one_heading = any(names.heading_key("".join(cells)) in PATHS for cells in rows.values())
            if has_one_heading or (width != 2 and all(paths_only)):
                return False, False, 0, -1, 0
            return False, bool(images), 0, int(2 * len(wide) > len(rows)), 0
        whole = sum(set(cell).isdisjoint(_SEPARATORS) for cell in images)
        is_table = 2 * regular >= len(rows) > 0
        return (
            _find_header(rows, reading) is not None and bool(wide),
            bool(images),
            whole,
            2 * regular * is_table,
            width,
        )

    return max(split, key=evidence)


def _find_header(rows: _Rows, reading: Reading) -> int | None:
    """Return the line that has the most of a known path heading and a known label heading, above the first image."""
    paths = {names.heading_key(reading.path_column or ""), *PATHS} - {""}
    labels = {*map(names.heading_key, reading.label_columns), *LABELS} - {""}
    is_wide, scores = any(len(cells) > 1 for cells in rows.values()), {}
    for number, cells in itertools.takewhile(lambda row: not _has_image(row[1]), rows.items()):
        keys = {key for key in map(names.heading_key, cells) if not key.isdigit()}
        # A label heading alone counts only near the top, since `label` may be a value in a list of ids.
        has_label = not labels.isdisjoint(keys) and (not paths.isdisjoint(keys) or number == min(rows))
        if sum(map(bool, cells)) > is_wide and (score := 2 * (not paths.isdisjoint(keys)) + has_label):
            scores[number] = score
    return max(scores, key=scores.__getitem__, default=None)


def _guess_header(rows: _Rows, first_image: int | None, width: int) -> int | None:
    """Return a line of unknown headings: a full one at the top of the rows, which does not look like one of them."""
    full = [n for n, cells in rows.items() if sum(map(bool, cells)) >= max(2, width - 1) and cells[0][:1] != "#"]
    above = full[:1] if first_image is None else [number for number in full if number < first_image][-1:]
    for number in above:
        below = [cells for other, cells in rows.items() if other > number]
        recurs = any(
            cell and cell == other for cells in below for cell, other in zip(rows[number], cells, strict=False)
        )
        is_id = first_image is None and any(map(str.isdigit, rows[number][0]))
        if not (recurs or is_id):
            return number
    return None


def _first_row(rows: _Rows, first_image: int | None, width: int) -> int:
    """Return the first line of a list without a header. Above it are titles."""
    full = [number for number, cells in rows.items() if len(cells) == width and all(cells[:2])]
    return min([*full[:1], *([] if first_image is None else [first_image])], default=0)


def _is_columnar(cells: Sequence[str], width: int) -> bool:
    """Whether the words after a path are columns, as in `0 1 0` or `cat train`, and not a label such as `sea lion`."""
    numeric = all(cell.lstrip("-").replace(".", "", 1).isdigit() for cell in cells[1:])
    return len(cells) == width and (numeric or cells[-1].lower() in names.SETS)


def _rows(source: Path, layout: _Layout, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not empty, a `#` comment or a repeat of the header."""
    lines: Iterator[str] = itertools.islice(_lines(source, strict=strict), layout.skip_lines, None)
    if layout.separator == _SPACE:
        lines = (" ".join(text.split("\t")).strip() + "\n" for text in lines)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    line, header = layout.skip_lines + 1, list(layout.header)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if strict and layout.skip_lines + reader.line_num > line and any(_holds_rows(cell, layout) for cell in raw):
                raise InputError(f"{source}, line {line}: a cell runs on to the next line; is a quote left open?")
            if layout.separator == _SPACE:
                cells = _join_path(cells) if layout.path_first else cells
                if layout.width == 2 and len(cells) > 2:
                    last = len(cells) - 1 if names.is_image(cells[-1]) else 1
                    cells = [" ".join(cells[:last]), " ".join(cells[last:])]
            if any(cells) and cells != header and not _is_comment(cells, layout):
                yield line, cells + [""] * (layout.width - len(cells))
            line = layout.skip_lines + reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"{source}, line {line}: {error}; is a quote left open?") from None


def _is_comment(cells: Sequence[str], layout: _Layout) -> bool:
    """Below a header, a row that only starts with a cell such as `#12` or `#N/A` is data."""
    if cells[0][:1] != "#" or _has_image(cells):
        return False
    is_full = layout.header and layout.separator != _SPACE and len(cells) == layout.width and any(cells[1:])
    return not (is_full and len(cells[0].split()) == 1 and cells[0].strip("#"))


def _holds_rows(cell: str, layout: _Layout) -> bool:
    """Whether a cell of several lines has swallowed a row, unlike a note that has line breaks."""
    return any(_has_image([x.strip(' "') for x in line.split(layout.separator)]) for line in cell.splitlines()[1:])


def _join_path(cells: list[str]) -> list[str]:
    end = next((index + 1 for index, cell in enumerate(cells) if names.is_image(cell)), 1)
    return [" ".join(cells[:end]), *cells[end:]]


def _has_image(cells: Sequence[str]) -> bool:
    return any(map(names.is_image, cells))


def _cells(line: str, separator: str) -> list[str]:
    text = line.replace("\t", " ").strip() if separator == _SPACE else line
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return [text]


def _lines(source: Path, *, strict: bool) -> Iterator[str]:
    try:
        with source.open(encoding="utf-8-sig", errors="strict" if strict else "replace", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text; save it as CSV UTF-8") from None
