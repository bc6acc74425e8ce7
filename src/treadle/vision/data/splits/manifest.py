"""manifest.safetensors: what a run began with, which a resume must find again. split.csv shows its split."""

import csv
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from treadle import files
from treadle.errors import InputError, inert
from treadle.vision.data.dataset import SETS, Dataset, Digests, Images
from treadle.vision.data.splits.lineage import PARTS, Lineage
from treadle.vision.data.splits.sampling import UNSCORED, Indices
from treadle.vision.data.splits.split import TRAIN, USES, Split

FORMAT_VERSION = 2
_FACTS = ("options", "class_names", "white_level", "input_shape", "processes", "start", "checks")


class OtherImages(InputError):
    """Its message says how they differ from a run's."""


class _Set(NamedTuple):
    digests: Digests
    labels: Indices
    uses: NDArray[np.uint8]


@dataclass(frozen=True)
class Manifest:
    sets: Mapping[str, _Set]
    inherited: Lineage
    options: Mapping[str, Any]
    class_names: list[str]
    white_level: int
    input_shape: list[int] | None = None
    processes: int | None = None
    start: str | None = None
    """The copy of the starting weights, from the run directory."""
    checks: bool = True
    """How `sources.find` is to read the data."""

    @classmethod
    def of(cls, split: Split, inherited: Lineage, options: Mapping[str, Any]) -> "Manifest":
        sets = {name: _Set(x.digests, x.labels, split.uses[name]) for name, x in split.source.sets.items()}
        if options.get("synthetic-data"):
            sets = {}
        return cls(sets, inherited, options, [*split.source.class_names], split.source.white_level)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            with safe_open(path, "numpy") as file:
                facts, names = json.loads(file.metadata()["run"]), file.keys()
                if facts["format_version"] <= FORMAT_VERSION:
                    stored = [name for name in SETS if f"{name}.uses" in names]
                    sets = {n: _Set(*(file.get_tensor(f"{n}.{part}") for part in _Set._fields)) for n in stored}
                    inherited = Lineage(*(file.get_tensor(f"inherited.{part}") for part in PARTS))
                    return cls(sets, inherited, **{key: facts[key] for key in _FACTS})
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
        raise InputError(f"{path} has format version {facts['format_version']}; upgrade treadle")

    def write(self, path: Path) -> None:
        arrays = {f"{name}.{key}": x for name, each in self.sets.items() for key, x in each._asdict().items()}
        arrays |= {f"inherited.{part}": getattr(self.inherited, part) for part in PARTS}
        facts = {"format_version": FORMAT_VERSION} | {key: getattr(self, key) for key in _FACTS}
        contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        files.write_bytes(path, safetensors.numpy.save(contiguous, {"run": json.dumps(facts)}))

    @property
    def seen(self) -> Digests:
        """What any of the run's weights may have been trained on."""
        return np.concatenate([self.inherited.seen, *(x.digests[x.uses == TRAIN] for x in self.sets.values())])

    def with_repairs(self, data: Dataset, damaged: Digests) -> "Manifest":
        """Let a new image take the place of one that the run could not read, if that is gone and had its label."""
        sets = dict(self.sets)
        for name in sets.keys() & data.sets.keys() if len(damaged) else ():
            images, digests = data.sets[name], sets[name].digests.copy()
            new = [*np.flatnonzero(~np.isin(images.digests, digests))]
            for row in np.flatnonzero(np.isin(digests, damaged) & ~np.isin(digests, images.digests)):
                if (found := next((n for n in new if images.labels[n] == sets[name].labels[row]), None)) is not None:
                    digests[row] = images.digests[found]
                    new.remove(found)
            sets[name] = sets[name]._replace(digests=digests)
        return replace(self, sets=sets)

    def split_of(self, data: Dataset) -> Split:
        """Return the run's split of its images, in the order that they had, whatever they are now called."""
        if not self.sets:  # Synthetic data
            return Split.as_given(data) if self.options["validation"] else Split.as_given(data).unscored()
        if list(data.class_names) != self.class_names:
            raise OtherImages(f"the classes differ in {min(set(data.class_names) ^ set(self.class_names))!r}")
        if changed := [name for name in SETS if (name in data.sets) != (name in self.sets)]:
            raise OtherImages(f"the {changed[0]} set is {'new' if changed[0] in data.sets else 'gone'}")
        found = {name: _reordered(data.sets[name], stored) for name, stored in self.sets.items()}
        sets = {"training": found["train"], "validation": found.get("validation"), "test": found.get("test")}
        source = replace(data, white_level=self.white_level, **sets)  # type: ignore[arg-type]
        split = Split(source, {name: stored.uses for name, stored in self.sets.items()})
        return split.without_leaks(self.inherited.seen)  # A repaired image may be a copy.


def write_table(path: Path, split: Split, folds: Indices | None) -> None:
    """`folds` has an entry for each image that the run trains on."""
    with (
        files.replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split", "fold"])
        writer.writerows(_rows(split, folds))


def _rows(split: Split, folds: Indices | None) -> Iterator[tuple[str, str, str, str]]:
    data, numbers = split.source, iter(() if folds is None else folds.tolist())
    root, classes = f"{data.root}{os.sep}", [inert(name, "'") for name in data.class_names]
    for name, images in data.sets.items():
        for image, label, use in zip(images.names(), images.labels.tolist(), split.uses[name].tolist(), strict=True):
            fold = next(numbers, UNSCORED) if use == TRAIN else UNSCORED
            place = image.replace(root, "", 1) if images.encoded else f"{image} of {data.place(name)}"
            yield inert(place, "./"), classes[label], USES[use], "" if fold == UNSCORED else str(fold + 1)
    for skipped in data.skipped:
        yield inert(skipped.name.replace(root, "", 1), "./"), inert(skipped.label, "'"), "unreadable", ""


def _reordered(images: Images, stored: _Set) -> Images:
    if np.array_equal(images.digests, stored.digests) and np.array_equal(images.labels, stored.labels):
        return images
    if (new := ~np.isin(images.digests, stored.digests)).any():
        raise OtherImages(f"{new.sum():,} are new or changed, such as {images.name(int(new.argmax()))}")
    if (gone := ~np.isin(stored.digests, images.digests)).any() or len(images) != len(stored.digests):
        raise OtherImages(f"{gone.sum():,} are gone" if gone.any() else "the number of copies has changed")
    rows = np.empty(len(images), np.int64)
    rows[np.lexsort((stored.labels, stored.digests))] = np.lexsort((images.labels, images.digests))
    if (other := (images.labels[rows] != stored.labels) | (images.digests[rows] != stored.digests)).any():
        raise OtherImages(f"{other.sum():,} have another label, such as {images.name(int(rows[other.argmax()]))}")
    return images.select(rows)
