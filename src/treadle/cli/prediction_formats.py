"""Prints the results of `treadle predict` as a table, CSV or JSON lines."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.cli import tables

if TYPE_CHECKING:
    from treadle.vision.inference.predictor import Answer
    from treadle.vision.networks.model_card import ModelCard
    from treadle.vision.scoring.scores import Cell

_REMARKS = ("unsure", "unfamiliar")


class Row(NamedTuple):
    path: str
    answer: "Answer"
    heat_map: str | None = None


class Printer:
    def __init__(
        self, card: "ModelCard", top_k: int | None = None, threshold: float | None = None, *, heat_maps: bool = False
    ) -> None:
        self._task, self._top_k, self._threshold = card.make_task(), top_k, threshold
        # A single label's own columns already show the first rank.
        self._ranks = range(card.task == "single-label", min(top_k or 0, len(card.class_names)))
        self._extra_keys = ["unsure"] * (threshold is not None) + ["heat_map"] * heat_maps
        self._scores_familiarity = card.familiarity is not None

    def print(self, format_name: str, rows: Iterable[Row], paths: Sequence[str]) -> None:
        if format_name == "table":
            self._print_table(rows, paths)
        elif format_name == "csv":
            self._print_csv(rows)
        else:
            for row in rows:
                print(json.dumps(self._object(row)))

    def _object(self, row: Row) -> dict[str, Any]:
        extras = self._extras(row)
        fields = {key: value for key, value in vars(row.answer.prediction(self._task)).items() if key not in extras}
        if self._top_k:
            fields["probabilities"] = dict(self._ranked(row))
        return {"path": row.path} | fields | extras

    def _print_table(self, rows: Iterable[Row], paths: Sequence[str]) -> None:
        ranked = {f"rank {rank + 1}": [f"{name} (100.0%)" for name in self._task.names] for rank in self._ranks}
        columns = {"path": paths} | self._task.table_columns() | ranked
        widths = [tables.column_width([heading, *cells]) for heading, cells in columns.items()]
        print(" ".join(map(tables.padded, columns, widths)).rstrip())
        for row in rows:
            others = [f"{name} ({probability:.1%})" for name, probability in self._ranked(row)[self._ranks.start :]]
            cells = map(tables.padded, [row.path, *self._task.table_row(row.answer.activated), *others], widths)
            print(" ".join([*cells, ", ".join(filter(self._extras(row).get, _REMARKS))]).rstrip())

    def _print_csv(self, rows: Iterable[Row]) -> None:
        own = self._task.csv_header()
        own = own[: -len(self._task.names)] if self._top_k else own  # The ranks replace the column for each class.
        ranked = [f"{word}_{rank + 1}" for rank in self._ranks for word in ("label", "probability")]
        keys = ["unfamiliar", "unfamiliarity"] * self._scores_familiarity + self._extra_keys

        def cells(row: Row) -> "list[Cell]":
            others = [cell for pair in self._ranked(row)[self._ranks.start :] for cell in pair]
            extras = [json.dumps(x) if isinstance(x, bool) else x for x in map(self._extras(row).__getitem__, keys)]
            return [*self._task.csv_row(row.answer.activated)[: len(own)], *others, *extras]

        tables.write_csv([*own, *ranked, *keys], ((row.path, cells(row)) for row in rows))

    def _ranked(self, row: Row) -> list[tuple[str, float]]:
        if not self._top_k:
            return []
        return sorted(zip(self._task.names, row.answer.activated, strict=True), key=lambda x: -x[1])[: self._top_k]

    def _extras(self, row: Row) -> dict[str, Any]:
        extras: dict[str, Any] = {"unfamiliar": row.answer.unfamiliar, "unfamiliarity": row.answer.unfamiliarity}
        if self._threshold is not None:
            extras["unsure"] = not self._task.confidence(np.array(row.answer.activated)) >= self._threshold
        return extras | ({"heat_map": row.heat_map} if row.heat_map else {})
