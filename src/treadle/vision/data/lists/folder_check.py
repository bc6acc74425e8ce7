"""Reads class folders, and checks them against any CSV or JSON Lines lists among them, which may have other labels."""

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
_MAX_LISTS = 200
"""Only this many lists are read, shallowest first, since some datasets have a CSV file for every image."""
_BOX_HEADINGS = {"xmin", "x1", "bbox", "xcenter"}
"""A list with one of these columns labels bounding boxes, not whole images."""


class _Row(NamedTuple):
    source: Path
    image: str
    label: str


def load(root: Path) -> Dataset:
    """Read class folders, and raise if a list gives other labels. A Hugging Face metadata.csv overrides the folders."""
    data, non_images = folders.load(root)
    lists = {*listing.files_in(root, _is_list), *(Path(path) for path in non_images if _is_list(path))}
    sources = sorted(lists, key=lambda path: (len(path.parts), path))[:_MAX_LISTS]
    if not (entries := {source: listed for source in sources if (listed := _read_list(source, data.class_names))}):
        return data
    folder_labels = {
        os.path.normpath(path): data.class_names[label]
        for images in filter(None, (data.training, data.validation or data.test))
        for path, label in zip(images.items, images.labels.tolist(), strict=True)
    }
    # Lists with the same name, such as day1/labels.csv and day2/labels.csv, are compared as one.
    rows: dict[str, list[_Row]] = {}
    finder = _ImageFinder(list(folder_labels))
    for source, listed in entries.items():
        # Match a validation or test list by full path only, because its file names may recur in the class folders.
        by_name = set(names.words(source.stem)).isdisjoint(names.VALIDATION + names.TEST)
        matched = ((finder.find(source, path, by_name=by_name), label) for path, label in listed)
        rows.setdefault(source.name, []).extend(_Row(source, image, label) for image, label in matched if image)
    for group in rows.values():
        if row := _first_conflict(group, folder_labels, data.class_names):
            if _overrides_folders(row.source, root, data):
                listed_data = csv_sets.load(row.source)
                parts = filter(None, (listed_data.training, listed_data.validation, listed_data.test))
                if folder_labels.keys() <= {os.path.normpath(path) for images in parts for path in images.items}:
                    return listed_data
            remedy = "convert it to a CSV list" if row.source.suffix == ".jsonl" else "pass the list as the dataset"
            raise InputError(
                f"{row.source} labels {os.path.relpath(row.image, root)} as {row.label!r}, but its class folder is "
                f"{folder_labels[row.image]!r}; {remedy}, or move it away to use the folders"
            )
    return data


class _ImageFinder:
    """Matches a list's entry to an image, by its path or else by a unique file name or stem."""

    def __init__(self, images: Sequence[str]) -> None:
        self._images = set(images)
        self._by_name: dict[str, str | None] | None = None

    def find(self, source: Path, listed: str, *, by_name: bool) -> str | None:
        listed = listed.replace("\\", "/")
        if (path := os.path.normpath(os.path.join(source.parent, listed))) in self._images:  # noqa: PTH118
            return path
        # Do not match a bare number to a file's stem, because it may be a class index in a table of class names.
        if not by_name or listed.isdigit() or os.path.exists(path):  # noqa: PTH110
            return None
        if self._by_name is None:
            self._by_name = {}
            for image in self._images:
                _, folder, name = f"//{image}".rsplit("/", 2)
                for key in {f"{folder}/{name}", name, name.rpartition(".")[0]}:
                    self._by_name[key] = None if key in self._by_name else image
        return self._by_name.get("/".join(listed.split("/")[-2:]))


def _is_list(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _read_list(source: Path, class_names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (path, label) pairs, or [] if the file is not a list of image labels."""
    with suppress(InputError, OSError):
        if (predicted := predictions.is_prediction_file(source)) and not predictions.has_probabilities(source):
            return []
        if source.suffix.lower() == ".jsonl":
            pairs = list(_read_jsonl(source))
        elif _BOX_HEADINGS.isdisjoint((table := csv_table.read(source, strict=False)).layout.headings):
            pairs = list(zip(table.paths, table.labels, strict=True))
        else:
            return []
        # Ignore predictions of the folders' classes, which may be wrong. Other class names may be corrected labels.
        if predicted and not set(class_names).isdisjoint(label for _, label in pairs):
            return []
        missing_markers = labels.missing_markers(Counter(label for _, label in pairs if label))
        return [(path, label) for path, label in pairs if path and label and label not in missing_markers]
    return []


def _read_jsonl(source: Path) -> Iterator[tuple[str, str]]:
    with source.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            with suppress(ValueError, AttributeError, RecursionError):
                cells = {names.heading_key(key): value for key, value in json.loads(line).items() if value is not None}
                path = next((cells[key] for key in csv_table.PATHS if key in cells), "")
                label = next((cells[key] for key in csv_table.LABELS if key in cells), "")
                if "probabilities" not in cells:  # That key marks the output of `treadle predict`.
                    yield str(path), str(label)


def _first_conflict(rows: Sequence[_Row], folder_labels: dict[str, str], class_names: Sequence[str]) -> _Row | None:
    """Return a row whose label contradicts its folder. A one-to-one renaming, such as cat to cats or to 0, is fine."""
    first = {(folder_labels[row.image], row.label): row for row in reversed(rows)}
    pairs = {tuple(map(labels.normalize, pair)): row for pair, row in reversed(first.items())}
    labels_per_folder, folders_per_label = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    known = set(map(labels.normalize, class_names))
    for (folder, label), row in pairs.items():
        if folder != label:
            short, long = sorted(map(names.heading_key, (folder, label)), key=len)
            renamed = short in long or any(re.fullmatch(r"[a-z]?\d+", name) for name in (short, long))
            if not renamed or labels_per_folder[folder] > 1 or folders_per_label[label] > 1:
                return row
            if label in known and not label.isdigit():
                return row
    return None


def _overrides_folders(source: Path, root: Path, data: Dataset) -> bool:
    """Whether `source` is a Hugging Face metadata.csv with a `label` column, and there are no folders like val/."""
    layout = source.parent == root and source.name.lower() == "metadata.csv" and csv_table.detect_layout(source)
    if not (layout and layout.header and layout.headings[layout.label_column] in ("label", "labels")):
        return False
    return len(data.places) == 1 and not any(name.lower() in names.SETS for name in data.class_names)
