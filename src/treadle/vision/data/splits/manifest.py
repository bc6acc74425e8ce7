"""Records a run's images and their split: in manifest.safetensors for resuming, and in split.csv for the user."""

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
from treadle.errors import InputError, escape_csv_formula
from treadle.vision.data.dataset import SETS, Dataset, Digests, ImageSet, Labels
from treadle.vision.data.splits.lineage import FIELDS, Lineage
from treadle.vision.data.splits.sampling import NO_FOLD, Indices
from treadle.vision.data.splits.split import TRAIN, USES, Split

FORMAT_VERSION = 2
_METADATA_KEYS = ("options", "class_names", "white_level", "input_shape", "processes", "start", "checks")


class DatasetChanged(InputError):
    """The dataset's images differ from those in a run's manifest. The message says how."""


class _SavedSet(NamedTuple):
    digests: Digests
    labels: Labels
    uses: NDArray[np.uint8]


@dataclass(frozen=True)
class Manifest:
    sets: Mapping[str, _SavedSet]
    inherited: Lineage
    options: Mapping[str, Any]
    class_names: list[str]
    white_level: int
    input_shape: list[int] | None = None
    processes: int | None = None
    start: str | None = None
    """The path of the run's copy of its starting weights, relative to the run directory."""
    checks: bool = True
    """False if the run began in format 1, so that `sources.find` must read its data with the legacy rules."""

    @classmethod
    def from_split(cls, split: Split, inherited: Lineage, options: Mapping[str, Any]) -> "Manifest":
        sets = {name: _SavedSet(x.digests, x.labels, split.uses[name]) for name, x in split.source.sets.items()}
        if options.get("synthetic-data"):
            sets = {}
        return cls(sets, inherited, options, [*split.source.class_names], split.source.white_level)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            with safe_open(path, "numpy") as file:
                metadata, names = json.loads(file.metadata()["run"]), file.keys()
                if metadata["format_version"] <= FORMAT_VERSION:
                    stored = [name for name in SETS if f"{name}.uses" in names]
                    sets = {n: _SavedSet(*(file.get_tensor(f"{n}.{key}") for key in _SavedSet._fields)) for n in stored}
                    inherited = Lineage(*(file.get_tensor(f"inherited.{field}") for field in FIELDS))
                    return cls(sets, inherited, **{key: metadata[key] for key in _METADATA_KEYS})
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
        raise InputError(f"{path} has format version {metadata['format_version']}; upgrade treadle")

    def write(self, path: Path) -> None:
        arrays = {f"{name}.{key}": x for name, each in self.sets.items() for key, x in each._asdict().items()}
        arrays |= {f"inherited.{field}": getattr(self.inherited, field) for field in FIELDS}
        metadata = {"format_version": FORMAT_VERSION} | {key: getattr(self, key) for key in _METADATA_KEYS}
        contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        files.write_bytes(path, safetensors.numpy.save(contiguous, {"run": json.dumps(metadata)}))

    @property
    def seen(self) -> Digests:
        """The digests of every image that any of the run's weights may have been trained on."""
        return np.concatenate([self.inherited.seen, *(x.digests[x.uses == TRAIN] for x in self.sets.values())])

    def with_repairs(self, data: Dataset, damaged: Digests) -> "Manifest":
        """Accept replacements for `damaged` images, pairing each removed one with a new image of the same label."""
        sets = dict(self.sets)
        for name in sets.keys() & data.sets.keys() if len(damaged) else ():
            images, digests = data.sets[name], sets[name].digests.copy()
            new = [*np.flatnonzero(~np.isin(images.digests, digests))]
            for row in np.flatnonzero(np.isin(digests, damaged) & ~np.isin(digests, images.digests)):
                alike = (n for n in new if np.array_equal(images.labels[n], sets[name].labels[row]))
                if (match := next(alike, None)) is not None:
                    digests[row] = images.digests[match]
                    new.remove(match)
            sets[name] = sets[name]._replace(digests=digests)
        return replace(self, sets=sets)

    def restore_split(self, data: Dataset) -> Split:
        """Rebuild the run's split and image order from `data`, matching by digest so that renamed files still work."""
        if not self.sets:  # Synthetic data
            split = Split.from_dataset(data)
            return split if self.options["validation"] else split.without_validation()
        if list(data.class_names) != self.class_names:
            raise DatasetChanged(f"the classes differ in {min(set(data.class_names) ^ set(self.class_names))!r}")
        if changed := [name for name in SETS if (name in data.sets) != (name in self.sets)]:
            raise DatasetChanged(f"the {changed[0]} set is {'new' if changed[0] in data.sets else 'gone'}")
        ordered = {name: _in_stored_order(data.sets[name], stored) for name, stored in self.sets.items()}
        sets = {"training": ordered["train"], "validation": ordered.get("validation"), "test": ordered.get("test")}
        source = replace(data, white_level=self.white_level, **sets)  # type: ignore[arg-type]
        split = Split(source, {name: stored.uses for name, stored in self.sets.items()})
        return split.without_leaks(self.inherited.seen)  # A repaired image may duplicate one in another set.


def write_split_csv(path: Path, split: Split, folds: Indices | None) -> None:
    """Write split.csv. `folds` has the cross-validation fold of each training image."""
    with (
        files.atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split", "fold"])
        writer.writerows(_csv_rows(split, folds))


def _csv_rows(split: Split, folds: Indices | None) -> Iterator[tuple[str, str, str, str]]:
    data, next_folds = split.source, iter(() if folds is None else folds.tolist())
    root = f"{data.root}{os.sep}"
    for name, images in data.sets.items():
        for image, label, use in zip(images.names(), images.labels.tolist(), split.uses[name].tolist(), strict=True):
            fold = next(next_folds, NO_FOLD) if use == TRAIN else NO_FOLD
            path = image.replace(root, "", 1) if images.is_encoded else f"{image} of {data.location(name)}"
            text = data.label_text(label)
            text = text if data.task == "regression" else escape_csv_formula(text, "'")
            yield escape_csv_formula(path, "./"), text, USES[use], "" if fold == NO_FOLD else str(fold + 1)
    for skipped in data.skipped:
        path = skipped.name.replace(root, "", 1)
        yield escape_csv_formula(path, "./"), escape_csv_formula(skipped.label, "'"), "unreadable", ""


def _in_stored_order(images: ImageSet, stored: _SavedSet) -> ImageSet:
    if np.array_equal(images.digests, stored.digests) and np.array_equal(images.labels, stored.labels):
        return images
    if (new := ~np.isin(images.digests, stored.digests)).any():
        raise DatasetChanged(f"{new.sum():,} are new or changed, such as {images.name(int(new.argmax()))}")
    if (gone := ~np.isin(stored.digests, images.digests)).any() or len(images) != len(stored.digests):
        raise DatasetChanged(f"{gone.sum():,} are gone" if gone.any() else "the number of duplicate images has changed")
    rows = np.empty(len(images), np.int64)
    labels, stored_labels = images.labels.reshape(len(rows), -1), stored.labels.reshape(len(rows), -1)
    rows[np.lexsort((*stored_labels.T, stored.digests))] = np.lexsort((*labels.T, images.digests))
    if (changed := (labels[rows] != stored_labels).any(1) | (images.digests[rows] != stored.digests)).any():
        example = images.name(int(rows[changed.argmax()]))
        raise DatasetChanged(f"{changed.sum():,} have another label, such as {example}")
    return images.select(rows)
