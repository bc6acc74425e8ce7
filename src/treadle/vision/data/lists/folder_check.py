"""Reads class folders, and checks them against any lists among them, which may have other labels, or groups."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle.errors import InputError
from treadle.vision.data import groups, labels, listing, names
from treadle.vision.data.dataset import Dataset
from treadle.vision.data.formats import folders
from treadle.vision.data.lists import columns, discovery, list_sets, predictions
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables import readers
from treadle.vision.data.tables.table import Table

_SUFFIXES = (*readers.CSV.suffixes, ".jsonl", ".json")
_MAX_LISTS = 200
"""Only this many lists are read, shallowest first, since some datasets have a CSV file for every image."""
_BOX_HEADINGS = {"xmin", "x1", "bbox", "xcenter"}
"""A list with one of these columns labels bounding boxes, not whole images."""


class _Row(NamedTuple):
    source: Path
    image: str
    label: str


def load(root: Path, reading: Reading) -> Dataset:
    """Read class folders, and raise if a list gives other labels. A Hugging Face metadata.csv overrides the folders."""
    data, non_images = folders.load(root, reading)
    if reading.legacy:
        return data
    lists = {*listing.files_in(root, _is_list), *(Path(path) for path in non_images if _is_list(path))}
    sources = sorted(lists, key=lambda path: (len(path.parts), path))[:_MAX_LISTS]
    if not (tables := list(_read_tables(sources, reading))):
        return data
    folder_labels = {
        os.path.normpath(path): data.class_names[label]
        for images in filter(None, (data.training, data.validation or data.test))
        for path, label in zip(images.items, images.labels.tolist(), strict=True)
    }
    finder = _ImageFinder([os.path.normpath(path) for images in data.sets.values() for path in images.items])
    # Lists with the same name, such as day1/labels.csv and day2/labels.csv, are compared as one.
    rows: dict[str, list[_Row]] = {}
    group_of, origin, unused = dict[str | None, str](), "", []
    for table, path in tables:
        # Match a validation or test list by full path only, because its file names may recur in the class folders.
        source = table.source
        by_name = set(names.words(source.stem)).isdisjoint(names.VALIDATION + names.TEST)
        images = [finder.find(source, cell, by_name=by_name) if cell else None for cell in table.text(path)]
        listed = zip(images, _labels(table, path, data.class_names), strict=False)
        rows.setdefault(source.name, []).extend(
            _Row(source, image, label) for image, label in listed if image and label and image in folder_labels
        )
        has_groups = not reading.group_column or table.find(reading.group_column) is not None
        if has_groups and (group := columns.group_column(table, reading, [path])) is not None and any(images):
            group_of |= zip(images, table.text(group), strict=True)
            origin = f"the column {table.header[group]} of {source.name}"
        elif any(images) and len(table.header) > 1 and not columns.known_label(table, path):
            unused.append(source)
    for same_name in rows.values():
        if row := _first_conflict(same_name, folder_labels, data.class_names):
            return _resolve_conflict(row, root, data, folder_labels, reading)
    if origin:
        cells = {name: [group_of.get(os.path.normpath(x), "") for x in each.items] for name, each in data.sets.items()}
        data = groups.assign(data, cells, origin)
    return data.with_ignored(unused, "the folders give the classes; --label-column would take them from the list")


def _resolve_conflict(row: _Row, root: Path, data: Dataset, folder_labels: dict[str, str], reading: Reading) -> Dataset:
    if _overrides_folders(row.source, root, data):
        listed = list_sets.load(discovery.from_file(row.source), reading)
        if folder_labels.keys() <= {os.path.normpath(name) for x in listed.sets.values() for name in x.names()}:
            return listed
    raise InputError(
        f"{row.source} labels {os.path.relpath(row.image, root)} as {row.label!r}, but its class folder is "
        f"{folder_labels[row.image]!r}; pass the list as the dataset or name its --label-column, or move it away to "
        "use the folders"
    )


class _ImageFinder:
    """Matches a list's entry to an image, by its path or else by a unique file name or stem."""

    def __init__(self, images: Sequence[str]) -> None:
        self._images = {unicodedata.normalize("NFC", image): image for image in images}
        self._by_name: dict[str, str | None] | None = None

    def find(self, source: Path, listed: str, *, by_name: bool) -> str | None:
        listed = unicodedata.normalize("NFC", listed.replace("\\", "/"))
        path = os.path.normpath(os.path.join(source.parent, listed))  # noqa: PTH118
        if image := self._images.get(unicodedata.normalize("NFC", path)):
            return image
        # Do not match a bare number to a file's stem, because it may be a class index in a table of class names.
        if not by_name or listed.isdigit() or os.path.exists(path):  # noqa: PTH110
            return None
        if self._by_name is None:
            self._by_name = {}
            for composed, image in self._images.items():
                _, folder, name = f"//{names.slashed(composed)}".rsplit("/", 2)
                for key in {f"{folder}/{name}", name, name.rpartition(".")[0]}:
                    self._by_name[key] = None if key in self._by_name else image
        return self._by_name.get("/".join(listed.split("/")[-2:]))


def _is_list(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _read_tables(sources: Sequence[Path], reading: Reading) -> Iterator[tuple[Table, int]]:
    """Yield the files that are lists of images, each with its column of paths."""
    for source in sources:
        with suppress(InputError, OSError):
            is_guess = predictions.is_prediction_file(source) and not predictions.has_outputs(source)
            if readers.may_be_list(source) and not is_guess:
                table = readers.read([source], reading, strict=False)
                yield table, columns.path_column(table, reading)


def _labels(table: Table, path: int, class_names: Sequence[str]) -> list[str]:
    """Return each row's label, or "" if it is missing. Return [] if the table has no labels of whole images."""
    with suppress(InputError):
        if (known := columns.known_label(table, path)) and _BOX_HEADINGS.isdisjoint(table.keys):
            cells = list(map(labels.clean, table.text(known[0])))
            # Ignore predictions of the folders' classes, which may be wrong. Other class names may be corrected labels.
            if not (predictions.has_outputs(table.source) and not set(class_names).isdisjoint(cells)):
                missing_markers = labels.missing_markers(Counter(filter(None, cells)))
                return ["" if cell in missing_markers else cell for cell in cells]
    return []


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
    """Whether `source` is a Hugging Face metadata file with a `label` column, and there are no folders like val/."""
    if source.parent != root or source.name.lower() not in ("metadata.csv", "metadata.jsonl"):
        return False
    has_label = readers.read([source], Reading(), 1, strict=False).first_of(("label", "labels")) is not None
    return has_label and len(data.places) == 1 and not any(name.lower() in names.SETS for name in data.class_names)
