"""Prints predictions and scores. File and class names are escaped against terminal codes and CSV formulas."""

import csv
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from treadle.errors import escape_csv_formula, printable

Predictions = Iterable[tuple[str, list[float]]]

_MAX_COLUMN_WIDTH = 80


def print_scores(lines: Sequence[str], classes: Sequence[Mapping[str, Any]]) -> None:
    print(*map(printable, lines), sep="\n", end="\n\n")
    width = _column_width(["class", *(row["class"] for row in classes)])
    print(_padded("class", width), " images  precision  recall     F1  most often mistaken for")
    for row in classes:
        precision, recall, f1 = (
            "" if row[key] is None else format(row[key], spec)
            for key, spec in {"precision": ".1%", "recall": ".1%", "f1": ".3f"}.items()
        )
        figures = f"{row['samples']:7,}  {precision:>9}  {recall:>6}  {f1:>5}"
        print(f"{_padded(row['class'], width)} {figures}  {printable(row['mistaken_for'] or '')}".rstrip())


def print_per_image_csv(paths: Iterable[str], answers: Sequence[Iterable[Any]], class_names: Sequence[str]) -> None:
    """Print `evaluate --format csv`, with a row for each image. `answers` is a `scores.ImageResults`."""
    writer, names = csv.writer(sys.stdout), [escape_csv_formula(name, "'") for name in class_names]
    writer.writerow(["path", "label", "prediction", "probability", "loss"])
    for path, label, prediction, probability, loss, _ in zip(paths, *answers, strict=True):
        cells = escape_csv_formula(path, "./"), names[label], names[prediction]
        writer.writerow([*cells, f"{probability:.7g}", f"{loss:.7g}"])


def _print_table(predictions: Predictions, class_names: Sequence[str], paths: Sequence[str]) -> None:
    widths = _column_width(["path", *paths]), _column_width(["label", *class_names])
    print(_padded("path", widths[0]), _padded("label", widths[1]), "probability")
    for path, row in predictions:
        print(_padded(path, widths[0]), _padded(_top_label(row, class_names), widths[1]), f"{max(row):11.1%}")


def _print_csv(predictions: Predictions, class_names: Sequence[str], paths: Sequence[str]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(["path", "label", "probability", *(f"p({name})" for name in class_names)])
    for path, row in predictions:
        cells = escape_csv_formula(path, "./"), escape_csv_formula(_top_label(row, class_names), "'")
        writer.writerow([*cells, *(f"{probability:.7g}" for probability in (max(row), *row))])


def _print_jsonl(predictions: Predictions, class_names: Sequence[str], paths: Sequence[str]) -> None:
    for path, row in predictions:
        probabilities = dict(zip(class_names, row, strict=True))
        print(json.dumps({"path": path, "label": _top_label(row, class_names), "probabilities": probabilities}))


PREDICTIONS = {"table": _print_table, "csv": _print_csv, "jsonl": _print_jsonl}


def _top_label(row: list[float], class_names: Sequence[str]) -> str:
    return class_names[row.index(max(row))]


def _column_width(cells: Iterable[str]) -> int:
    return min(max(cell_len(printable(cell)) for cell in cells), _MAX_COLUMN_WIDTH) + 1


def _padded(cell: str, width: int) -> str:
    cell = printable(cell)
    return cell + " " * (width - cell_len(cell))
