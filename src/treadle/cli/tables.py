"""Prints predictions and scores. The names of files and classes stay text, in a terminal and in a spreadsheet."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from treadle.errors import printable

Predictions = Iterable[tuple[str, list[float]]]

_WIDEST = 80


def print_scores(notes: Sequence[str], result: Mapping[str, Any], classes: Sequence[Mapping[str, Any]]) -> None:
    print(*map(printable, notes), sep="\n")
    print(
        f"accuracy {result['validation_accuracy']:.2%}  top-5 {result['validation_top5_accuracy']:.2%}  "
        f"loss {result['validation_loss']:.4f}  on {result['validation_samples']:,} images\n"
    )
    width = _width(["class", *(row["class"] for row in classes)])
    print(_padded("class", width), " images  accuracy  most often mistaken for")
    for row in classes:
        accuracy = "" if row["accuracy"] is None else f"{row['accuracy']:.1%}"
        rival = printable(row["mistaken_for"] or "")
        print(f"{_padded(row['class'], width)} {row['samples']:7,}  {accuracy:>8}  {rival}".rstrip())


def _table(predictions: Predictions, class_names: Sequence[str], paths: Sequence[str]) -> None:
    widths = _width(["path", *paths]), _width(["label", *class_names])
    print(_padded("path", widths[0]), _padded("label", widths[1]), "probability")
    for path, row in predictions:
        print(_padded(path, widths[0]), _padded(_label(row, class_names), widths[1]), f"{max(row):11.1%}")


def _csv(predictions: Predictions, class_names: Sequence[str], paths: Sequence[str]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(["path", "label", "probability", *(f"p({name})" for name in class_names)])
    for path, row in predictions:
        cells = _inert(path, "./"), _inert(_label(row, class_names), "'")
        writer.writerow([*cells, *(f"{probability:.7g}" for probability in (max(row), *row))])


def _jsonl(predictions: Predictions, class_names: Sequence[str], paths: Sequence[str]) -> None:
    for path, row in predictions:
        probabilities = dict(zip(class_names, row, strict=True))
        print(json.dumps({"path": path, "label": _label(row, class_names), "probabilities": probabilities}))


PREDICTIONS = {"table": _table, "csv": _csv, "jsonl": _jsonl}


def _label(row: list[float], class_names: Sequence[str]) -> str:
    return class_names[row.index(max(row))]


def _inert(cell: str, guard: str) -> str:
    """A spreadsheet takes a cell that starts with one of these for a formula."""
    return guard + cell if re.match(r"\s*[-+=@]|[\t\r]", cell) and not re.fullmatch(r"[-+]?[\d.]+", cell) else cell


def _width(cells: Iterable[str]) -> int:
    return min(max(cell_len(printable(cell)) for cell in cells), _WIDEST) + 1


def _padded(cell: str, width: int) -> str:
    cell = printable(cell)
    return cell + " " * (width - cell_len(cell))
