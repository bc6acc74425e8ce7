"""Reads the CSV of `treadle audit`, as the user has edited it, and applies it to a dataset (`--corrections`)."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from treadle import files
from treadle.errors import InputError, did_you_mean, join_or, printable
from treadle.vision.data import names
from treadle.vision.data.dataset import Dataset, LabelVersions, differ
from treadle.vision.data.lists import numbers, predictions
from treadle.vision.data.reading import Reading
from treadle.vision.data.splits.split import DROPPED, TRAIN, Split
from treadle.vision.data.tables import readers
from treadle.vision.data.tables.table import LABELS, PATHS, Table

Action = Literal["auto", "relabel", "drop", "keep"]
"""`auto` is a suggestion that nobody has reviewed, so it is trained on but never scored against."""
ACTIONS: tuple[Action, ...] = get_args(Action)
_ROUNDING = 0.05
"""How far a spreadsheet may have rounded a number, in standard deviations of its target."""


class _Row(NamedTuple):
    where: str
    path: str
    action: Action
    label: str | None
    """The label that the audit saw, if the file has it."""
    suggestion: str
    problem: str
    other: str


def drops_unreadable(source: Path) -> bool:
    return any(row.problem == "unreadable" and row.action == "drop" for row in _rows(_table(source)))


def applied(source: Path, data: Dataset) -> Split:
    """Return the dataset's own split, with the corrected labels and without the dropped images."""
    rows = _rows(table := _table(source))
    images, labels, uses = _Images(data), _Labels(data, rows, table.separator), Split.from_dataset(data).uses
    versions = {name: LabelVersions(x.labels, x.labels.copy(), x.labels.copy()) for name, x in data.sets.items()}
    decided: dict[tuple[str, int], tuple[_Row, Any]] = {}
    for row in sorted(rows, key=lambda row: row.action == "relabel"):  # The user's word comes last.
        if not (found := images.find(row)):
            continue
        new = labels.parse(row, "suggestion") if row.action in ("auto", "relabel") else None
        found = labels.matching(row, found, new)
        if row.action == "drop" and row.problem in ("duplicate", "leak") and _key(row.other) == _key(row.path):
            found = found[1:] or found  # A list names the file twice, and the first of them is the original.
        for name, index in found:
            if row.action == "drop":
                uses[name][index] = DROPPED
            elif new is not None:
                other, earlier = decided.get((name, index), (row, new))
                if other.action == row.action and not np.array_equal(earlier, new):
                    raise InputError(f"{row.where}: {other.where} gives {row.path} another label; keep one of the rows")
                decided[name, index] = row, new
                versions[name].suggested[index] = new
                if row.action == "relabel":
                    versions[name].accepted[index] = new
    if (uses["train"] == DROPPED).all():
        raise InputError(f"{source} drops every training image; keep some")
    sets = {name: replace(x, versions=versions[name]).for_scoring() for name, x in data.sets.items()}
    return Split(data.with_sets(sets), uses)


def checked(split: Split) -> Dataset:
    """Return the split's dataset, with notes on what any corrections change. Raise if they leave a class empty."""
    data, accepted, suggested, unused, held_out, dropped = split.data, 0, 0, 0, 0, 0
    if (own := split.source.training.versions) is None:
        return data
    if data.task == "single-label":
        remaining = own.suggested[split.uses["train"] != DROPPED]
        if len(emptied := np.setdiff1d(own.read, remaining)):
            name = data.class_names[emptied[0]]
            raise InputError(f"the corrections leave no training image of {name!r}; keep one, or remove the class")
    for name, images in split.source.sets.items():
        assert images.versions
        uses, (read, reviewed, automatic) = split.uses[name], images.versions
        by_user, by_audit = differ(read, reviewed) & (uses != DROPPED), differ(reviewed, automatic) & (uses != DROPPED)
        accepted, held_out = accepted + by_user.sum(), held_out + (by_user & (uses != TRAIN)).sum()
        suggested, unused = suggested + (by_audit & (uses == TRAIN)).sum(), unused + (by_audit & (uses != TRAIN)).sum()
        dropped += (uses == DROPPED).sum()
        held_out += (uses == DROPPED).sum() * (name != "train")
    note = f"corrections: {suggested:,} labels changed by auto, {accepted:,} by relabel, and {dropped:,} images dropped"
    data = data.with_note(note + f"; {held_out:,} of these changes are to held-out images" * bool(held_out))
    if suggested or unused:
        ignored = f", and {unused:,} for images outside training are not used" * bool(unused)
        data = data.with_note(f"auto rows are unreviewed, so scores use the old labels{ignored}; relabel accepts a row")
    return data


def _table(source: Path) -> Table:
    if not source.is_file():
        raise InputError(f"corrections={source} is not a file; write one with `treadle audit DATA --format csv`")
    return readers.read([source], Reading())


def _rows(table: Table) -> list[_Row]:
    source, path, label = table.source, table.first_of(PATHS), table.first_of(LABELS)
    suggestion, action, problem, other = map(table.find, ("suggestion", "action", "problem", "other"))
    if suggestion is None and problem is None:  # A list that the user wrote gives the new labels.
        if label is not None:
            _check_own_list(table, label)
        label, suggestion = None, label
    if path is None or (suggestion is None and action is None):
        raise InputError(f"{source} needs a header with path, and with action or label, as `treadle audit` writes it")
    if action is None and problem is not None:
        raise InputError(f"{source} has no column action, which says what to do with each finding; restore it")
    columns = path, action, label, suggestion, problem, other
    cells = [[""] * len(table) if x is None else table.text(x) for x in columns]
    rows = []
    for number, (name, word, old, new, kind, original) in enumerate(zip(*cells, strict=True)):
        where, word = table.where(number), "relabel" if action is None else word or "keep"
        if (chosen := next((each for each in ACTIONS if each == word.lower()), None)) is None:
            raise InputError(f"{where}: the action is {word!r}; use {join_or(ACTIONS)}")
        if chosen == "keep" and new and kind.lower() != "label":
            raise InputError(f"{where}: the row has the new label {new!r}, but says keep; write relabel, or clear it")
        if chosen in ("auto", "relabel") and suggestion is None:
            raise InputError(f"{where}: {chosen} needs the new label, in a column suggestion")
        rows.append(_Row(where, name, chosen, None if label is None else old, new, kind.lower(), original))
    return rows


def _check_own_list(table: Table, label: int) -> None:
    """Refuse a list whose column `label` may not hold the labels that the user means."""
    heading, keys = table.header[label], table.keys
    if "prediction" not in keys and predictions.has_outputs(table.source):
        raise InputError(
            f"{table.source} has a model's predictions, and scores against those would flatter it; "
            f"keep the rows that you have checked, with only the columns path and {heading}"
        )
    for key, name in zip(keys, table.header, strict=True):
        if re.fullmatch("(new|correct|corrected|fixed|true|actual|suggested)(labels?|class)?", key):
            raise InputError(
                f"{table.source} has the columns {heading} and {name}; "
                "name the one with the new labels suggestion, or remove the other"
            )


class _Images:
    """Finds images by their paths from the dataset's root, or from the working directory."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._places = defaultdict[str, list[tuple[str, int]]](list)
        for name in data.sets:
            for index, path in enumerate(data.paths(name)):
                self._places[_key(path)].append((name, index))
        for skipped in data.skipped:
            self._places.setdefault(_key(data.relative_name(skipped.name)), [])

    def find(self, row: _Row) -> list[tuple[str, int]]:
        """Return the sets and positions of the row's image, or nothing if it is unreadable or no longer matters."""
        for path in (row.path, row.path.replace("\\", "/")):
            if _key(path) in self._places:
                return self._places[_key(path)]
            with suppress(UnicodeError):  # The file system's encoding lacks a letter.
                resolved = str(files.absolute(Path(printable(path)).parent) / Path(path).name)
                if (key := _key(self._data.relative_name(resolved))) in self._places:
                    return self._places[key]
        if row.action == "keep" or (row.action, row.problem) == ("drop", "unreadable"):
            return []  # The user may have deleted or moved the file since the audit.
        name = row.path.replace("\\", "/").rpartition("/")[2]
        advice = did_you_mean(row.path, [key for key in self._places if name and key.endswith(name)][:100])
        raise InputError(
            f"{row.where}: {row.path!r} is not an image of {self._data.description}"
            + (advice or "; correct the path, or delete the row")
        )


def _key(path: str) -> str:
    """Undo what writing a CSV, and a spreadsheet's saving it, may do to a path."""
    text = printable(path).encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", text).removeprefix("./").strip()


class _Labels:
    """Reads the text that `Dataset.label_text` writes."""

    def __init__(self, data: Dataset, rows: Sequence[_Row], separator: str) -> None:
        self._data = data
        self._index = names.ClassIndex([_key(name) for name in data.class_names])
        columns = ("label", "suggestion") if data.task == "regression" else ()
        self._marks = {column: _decimal_mark(rows, column, separator) for column in columns}

    def parse(self, row: _Row, column: Literal["label", "suggestion"]) -> Any:
        text, where = getattr(row, column), row.where
        task, count = self._data.task, len(self._data.class_names)
        if not text and task != "multi-label":
            raise InputError(f"{where}: the new label is empty; fill in the suggestion, or write keep or drop")
        if task == "single-label":
            return self._class(text, where)
        if task == "multi-label":
            parts = [text] if text in self._data.class_names else [part.strip() for part in text.split(";")]
            return np.isin(np.arange(count), [self._class(part, where) for part in parts if part]).astype(np.uint8)
        if len(parts := _numbers_in(text)) != count:
            raise InputError(f"{where}: {text!r} is not {count} numbers with semicolons between them")
        return numbers.parse_numbers(parts, "the label", lambda _: where, self._marks[column])

    def matching(self, row: _Row, found: Sequence[tuple[str, int]], new: Any) -> list[tuple[str, int]]:
        """Return those of `found` that have the row's old label, or its new one if the dataset has been mended."""
        if row.label is None or (not row.label and self._data.task != "multi-label"):
            return list(found)
        labels = [self._data.sets[name].labels[index] for name, index in found]
        for wanted in (self.parse(row, "label"), *[new] * (new is not None)):
            if rows := [
                x for x, own in zip(found, labels, strict=True) if np.all(abs(own - wanted) <= self._tolerance)
            ]:
                return rows
        raise InputError(
            f"{row.where}: the label is {row.label!r}, but the dataset has {self._data.label_text(labels[0])!r}; "
            "to change it, put the new label under suggestion and write relabel under action"
        )

    @cached_property
    def _tolerance(self) -> Any:
        return _ROUNDING * self._data.training.labels.std(0) if self._data.task == "regression" else 0

    def _class(self, text: str, where: str) -> int:
        known = self._data.class_names
        if text in known:
            return known.index(text)
        text = re.sub(r"^'(?=\s*[-+=@])", "", text)
        # A spreadsheet saves 007 as 7, and perhaps 1 as 1.0.
        if (value := _number(text)) is not None and (values := [*map(_number, known)]).count(value) == 1:
            return values.index(value)
        return self._index(_key(text), where)


def _numbers_in(text: str) -> list[str]:
    return [part.strip() for part in text.removeprefix("'").split(";")]


def _decimal_mark(rows: Sequence[_Row], column: str, separator: str) -> str:
    """One cell, such as 1.250, may not show its decimal mark, so the whole column decides."""
    cells = [(part, row.where) for row in rows for part in _numbers_in(getattr(row, column) or "")]
    return numbers.decimal_mark([part for part, _ in cells], "the label", lambda index: cells[index][1], separator)


def _number(text: str) -> float | None:
    return float(text.replace(",", ".")) if re.fullmatch(r"[-+]?\d+([.,]\d+)?", text) else None
