"""Checks class folders against the lists that lie among them, which may hold the real labels."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle.errors import InputError
from treadle.vision.data import labels, listing, names
from treadle.vision.data.dataset import Dataset
from treadle.vision.data.formats import folders
from treadle.vision.data.lists import csv_sets, csv_table, predictions

_SUFFIXES = (*csv_table.SUFFIXES, ".jsonl")
_MOST_LISTS = 200
"""The shallowest ones are read. There may be a table for each image."""
_BOXES = {"xmin", "x1", "bbox", "xcenter"}
"""A list with such a column labels objects, not images."""


class _Row(NamedTuple):
    source: Path
    image: str
    label: str


def load(root: Path) -> Dataset:
    """Read class folders, or the metadata.csv that labels their images otherwise. Stop at any other such list."""
    data, others = folders.load(root)
    found = {*listing.files_in(root, _is_list), *(Path(path) for path in others if _is_list(path))}
    sources = sorted(found, key=lambda path: (len(path.parts), path))[:_MOST_LISTS]
    if not (entries := {source: listed for source in sources if (listed := _entries(source, data.class_names))}):
        return data
    classes = {
        os.path.normpath(path): data.class_names[label]
        for images in filter(None, (data.training, data.validation or data.test))
        for path, label in zip(images.items, images.labels.tolist(), strict=True)
    }
    # Lists of one name, as in day1/labels.csv and day2/labels.csv, are judged together.
    rows: dict[str, list[_Row]] = {}
    finder = _Finder(list(classes))
    for source, listed in entries.items():
        # The images of test.csv may be numbered like those of the classes.
        by_name = set(names.words(source.stem)).isdisjoint(names.VALIDATION + names.TEST)
        matched = ((finder.image(source, path, by_name=by_name), label) for path, label in listed)
        rows.setdefault(source.name, []).extend(_Row(source, image, label) for image, label in matched if image)
    for group in rows.values():
        if row := _disagreeing(group, classes, data.class_names):
            if _replaces_folders(row.source, root, data):
                listed_data = csv_sets.load(row.source)
                parts = filter(None, (listed_data.training, listed_data.validation, listed_data.test))
                if classes.keys() <= {os.path.normpath(path) for images in parts for path in images.items}:
                    return listed_data
            cure = "write its labels as a CSV list" if row.source.suffix == ".jsonl" else "give the list as the dataset"
            raise InputError(
                f"{row.source} labels {os.path.relpath(row.image, root)} as {row.label!r}, but its class folder is "
                f"{classes[row.image]!r}; {cure}, or move it away to use the folders"
            )
    return data


class _Finder:
    """Finds the image that a list means, by its path or else by a file name or stem that only it has."""

    def __init__(self, images: Sequence[str]) -> None:
        self._images = set(images)
        self._named: dict[str, str | None] | None = None

    def image(self, source: Path, listed: str, *, by_name: bool) -> str | None:
        listed = listed.replace("\\", "/")
        if (path := os.path.normpath(os.path.join(source.parent, listed))) in self._images:  # noqa: PTH118
            return path
        # A bare number may be a class's, as in a table of class names.
        if not by_name or listed.isdigit() or os.path.exists(path):  # noqa: PTH110
            return None
        if self._named is None:
            self._named = {}
            for image in self._images:
                _, folder, name = f"//{image}".rsplit("/", 2)
                for key in {f"{folder}/{name}", name, name.rpartition(".")[0]}:
                    self._named[key] = None if key in self._named else image
        return self._named.get("/".join(listed.split("/")[-2:]))


def _is_list(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _entries(source: Path, class_names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the paths and labels, or nothing if the file is no list of images' labels."""
    with suppress(InputError, OSError):
        if (predicted := predictions.is_output(source)) and not predictions.has_probabilities(source):
            return []
        if source.suffix.lower() == ".jsonl":
            found = list(_json_entries(source))
        elif _BOXES.isdisjoint((table := csv_table.read(source, strict=False)).layout.headings):
            found = list(zip(table.paths, table.labels, strict=True))
        else:
            return []
        # Predictions of the folders' classes may be wrong. Those of other classes may have been corrected for training.
        if predicted and not set(class_names).isdisjoint(label for _, label in found):
            return []
        missing = labels.missing(Counter(label for _, label in found if label))
        return [(path, label) for path, label in found if path and label and label not in missing]
    return []


def _json_entries(source: Path) -> Iterator[tuple[str, str]]:
    with source.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            with suppress(ValueError, AttributeError, RecursionError):
                cells = {names.heading(key): value for key, value in json.loads(line).items() if value is not None}
                path, label = (
                    next((cells[k] for k in keys if k in cells), "") for keys in (csv_table.PATH, csv_table.LABEL)
                )
                if "probabilities" not in cells:  # As `treadle predict` writes.
                    yield str(path), str(label)


def _disagreeing(rows: Sequence[_Row], classes: dict[str, str], class_names: Sequence[str]) -> _Row | None:
    """Return a row whose label is not its folder's. A list may number the folders, or shorten or extend their names."""
    firsts = {(classes[row.image], row.label): row for row in reversed(rows)}
    pairs = {(labels.gist(folder), labels.gist(label)): row for (folder, label), row in reversed(firsts.items())}
    folder_uses, label_uses = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    known = set(map(labels.gist, class_names))
    for (folder, label), row in pairs.items():
        if folder != label:
            short, long = sorted(map(names.heading, (folder, label)), key=len)
            renamed = short in long or any(re.fullmatch(r"[a-z]?\d+", name) for name in (short, long))
            if not renamed or folder_uses[folder] > 1 or label_uses[label] > 1:
                return row
            if label in known and not label.isdigit():
                return row
    return None


def _replaces_folders(source: Path, root: Path, data: Dataset) -> bool:
    """Hugging Face's metadata.csv, with its column `label`, is meant to. It must not merge the folders' sets."""
    layout = csv_table.layout_of(source) if source.parent == root and source.name.lower() == "metadata.csv" else None
    if not (layout and layout.header and layout.headings[layout.label] in ("label", "labels")):
        return False
    return len(data.places) == 1 and not any(name.lower() in names.SETS for name in data.class_names)
