"""Reduces Label Studio's exports (JSON, JSON-MIN, CSV and TSV), which have a row per annotation, to a row per image."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.vision.data.tables.table import Cell, Table, to_cell

_BOOKKEEPING = {"id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"}
_ANSWERS = ("choices", "number", "rating", "taxonomy")
"""The kinds of result that are about a whole image."""


def is_full_export(tasks: Sequence[dict[str, Any]]) -> bool:
    return bool(tasks) and isinstance(tasks[0].get("data"), dict) and "annotations" in tasks[0]


def flatten(tasks: Sequence[dict[str, Any]], source: Path) -> list[tuple[int, dict[str, Any]]]:
    """Return the rows that JSON-MIN would have, each with its task's index. A model's `predictions` are not used."""
    rows = []
    for index, task in enumerate(tasks):
        try:
            done = [each for each in task.get("annotations") or () if not each.get("was_cancelled")]
            for each in [each for each in done if each.get("ground_truth")] or done or [None]:
                results = [result for result in (each or {}).get("result") or () if "from_name" in result]
                answers = {result["from_name"]: result["value"] for result in results}
                row = {**task["data"], **answers, "id": index, "annotator": "", "annotation_id": "1" if each else ""}
                rows.append((index, row))
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{source}, item {index + 1} is not a task as Label Studio exports it") from None
    return rows


def is_export(table: Table) -> bool:
    return {"id", "annotationid", "annotator"}.issubset(table.keys)


def one_row_per_image(table: Table) -> Table:
    """Keep each image's most frequent annotation. Images with none, or with a tie, are left out."""
    tasks, annotations = (table.columns[table.keys.index(key)] for key in ("id", "annotationid"))
    table = table.with_columns([index for index, key in enumerate(table.keys) if key not in _BOOKKEEPING])
    table = replace(table, columns=[list(map(_answer, column)) for column in table.columns])
    by_task: dict[Cell, list[int]] = {task: [] for task in tasks}
    for row, (task, annotation) in enumerate(zip(tasks, annotations, strict=True)):
        by_task[task] += [row] if annotation else []
    kept, tied = list[int](), list[int]()
    for rows in filter(None, by_task.values()):
        answers = [tuple(column[row] for column in table.columns) for row in rows]
        (best, votes), *others = Counter(answers).most_common(2)
        (tied if others and others[0][1] == votes else kept).append(rows[answers.index(best)])
    notes = []
    if unlabelled := len(by_task) - len(kept) - len(tied):
        notes.append(f"not using {unlabelled:,} images of {table.source.name}: they have no annotation")
    if tied:
        notes.append(f"not using {len(tied):,} images whose annotators disagree, such as {table.where(tied[0])}")
    return replace(table.with_rows(sorted(kept)), in_progress=True, notes=tuple(notes))


def _answer(cell: Cell) -> Cell:
    """Unwrap a result such as `{"choices": ["a", "b"]}` or `[{"number": 3}]`. Several choices come out sorted."""
    text = cell[0] if isinstance(cell, tuple) and len(cell) == 1 else cell
    if isinstance(text, str) and text.startswith(("{", "[{")):
        with suppress(ValueError, RecursionError, StopIteration, TypeError):
            result = json.loads(text)
            (result,) = result if isinstance(result, list) else [result]
            value = next(result[kind] for kind in _ANSWERS if kind in result)
            if "taxonomy" in result:
                value = [" > ".join(path) for path in value]
            cell = to_cell(value)
    return cell if isinstance(cell, str) else cell[0] if len(cell) == 1 else tuple(sorted(cell)) or ""
