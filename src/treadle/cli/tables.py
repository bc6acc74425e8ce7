"""Prints tables and CSV. File and class names are escaped against terminal codes and CSV formulas."""

import csv
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len

from treadle.errors import escape_csv_formula, printable

if TYPE_CHECKING:
    from treadle.vision.scoring.scores import Cell, Scores

_MAX_COLUMN_WIDTH = 80


def print_scores(lines: Sequence[str], scores: "Scores") -> None:
    print(*map(printable, lines), sep="\n", end="\n\n")
    rows, columns = scores.by_class(), []
    for column in scores.columns:
        cells = [column.title, *map(column.text, rows)]
        width = column_width(cells)
        columns.append([cell.rjust(width - 1) + " " if column.format else padded(cell, width) for cell in cells])
    for line in zip(*columns, strict=True):
        print(" ".join(line).rstrip())


def print_per_image_csv(paths: Iterable[str], scores: "Scores") -> None:
    """Print `evaluate --format csv`, with a row for each image."""
    header, rows = scores.table()
    write_csv(header, zip(paths, rows, strict=True))


def write_csv(header: Sequence[str], rows: Iterable[tuple[str, Sequence["Cell"]]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(["path", *header])
    for path, cells in rows:
        writer.writerow([escape_csv_formula(path, "./"), *map(_csv_text, cells)])


def _csv_text(cell: "Cell") -> str:
    if isinstance(cell, str):
        return escape_csv_formula(cell, "'")
    return f"{cell:.7g}" if isinstance(cell, float) else str(cell)


def column_width(cells: Iterable[str]) -> int:
    return min(max(cell_len(printable(cell)) for cell in cells), _MAX_COLUMN_WIDTH) + 1


def padded(cell: str, width: int) -> str:
    cell = printable(cell)
    return cell + " " * (width - cell_len(cell))
