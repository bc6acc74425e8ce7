"""Gives images their groups (a patient, a plant, a video) from a list's cells or from a pattern over file names."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from xxhash import xxh3_64_intdigest

from treadle.errors import InputError
from treadle.vision.data import labels, names
from treadle.vision.data.dataset import NO_GROUP, Dataset, ImageSet, ShardItem
from treadle.vision.data.names import slashed

_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")
"""Roboflow names each augmented copy after its source image."""


def assign(data: Dataset, cells: Mapping[str, Sequence[str]], origin: str) -> Dataset:
    """Return `data` with groups. `cells` names each image's group, for some of the sets.

    A group's number is the hash of its name, so it does not depend on the other groups or on the order of the images.
    """
    numbers, sets = dict[str, int](), {}
    for set_name, images in data.sets.items():
        own = cells.get(set_name) or [""] * len(images)
        numbers |= {cell: _number(cell) for cell in dict.fromkeys(own) if cell not in numbers}
        sets[set_name] = replace(images, groups=np.array([numbers[cell] for cell in own], np.int64))
    group_names = {number: cell for cell, number in reversed(numbers.items()) if number != NO_GROUP}
    data = replace(data.with_sets(sets), group_names=group_names)
    note = f"{len(group_names):,} groups, by {origin}; each stays on one side of every split"
    if alone := sum(numbers[cell] == NO_GROUP for own in cells.values() for cell in own):
        note += f", and {alone:,} images have no group"
    return data.with_note(note)


def from_pattern(data: Dataset, pattern: str, *, required: bool) -> Dataset:
    """Group by what a regular expression captures in each file's name, or in its path if the expression has a slash."""
    if not data.training.is_encoded:
        if not required:
            return data
        raise InputError(f"the images of {data.description} have no file names; leave out --group-pattern")
    search: Callable[[str], re.Match[str] | None] = re.compile(pattern).search

    def group(item: str | ShardItem) -> str:
        path = (
            slashed(item).removeprefix(slashed(f"{data.root}/")) if isinstance(item, str) else getattr(item, "name", "")
        )
        match = search(name := path if "/" in pattern else path.rpartition("/")[2])
        text = match and "/".join(filter(None, match.groups() or [match[0]]))
        if required and not text:
            raise InputError(f"--group-pattern '{pattern}' finds no group in {name!r}, the name of {item}")
        return text or ""

    def cells(images: ImageSet) -> list[str]:
        return list(map(group, images.take(slice(None))))

    found = {name: cells(images) for name, images in data.sets.items() if name != "test"}
    if (test := data.test) is not None:

        def with_cells() -> ImageSet:
            found["test"] = cells(test)
            return test

        data = data.with_test(data.location("test"), with_cells)
    return assign(data, found, f"the pattern {pattern}") if any(map(any, found.values())) else data


def from_roboflow_names(data: Dataset) -> Dataset:
    """Group a Roboflow export's augmented copies. It makes them only in the training set, after its own split."""
    if not (data.training.is_encoded and _ROBOFLOW_COPY.search(data.training.name(0))):
        return data
    sources = [match[1] if (match := _ROBOFLOW_COPY.search(name)) else "" for name in data.training.names()]
    # Unrelated images may have had one name, such as 1.jpg in each class's folder, but copies share their label too.
    texts = map(data.label_text, data.training.labels)
    cells = [source and f"{source} ({text})" for source, text in zip(sources, texts, strict=True)]
    return data if len(set(cells)) == len(cells) else assign(data, {"train": cells}, "Roboflow's source images")


def _number(cell: str) -> int:
    if not cell or labels.is_missing(cell):
        return NO_GROUP
    key = names.casefold(labels.clean(cell))
    return xxh3_64_intdigest(key.encode(errors="backslashreplace")) >> 1
