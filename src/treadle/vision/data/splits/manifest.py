"""Records a run's images and their split: in manifest.safetensors for resuming, and in split.csv for the user."""

import csv
import json
from collections import defaultdict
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
from treadle.vision.data.dataset import (
    NO_GROUP,
    SETS,
    Dataset,
    Digests,
    ImageSet,
    Labels,
    LabelVersions,
    TaskName,
    differ,
)
from treadle.vision.data.splits.grouped import unit_keys
from treadle.vision.data.splits.lineage import FIELDS, IMAGE_FIELDS, Lineage
from treadle.vision.data.splits.sampling import NO_FOLD, Indices
from treadle.vision.data.splits.split import DROPPED, TRAIN, USES, Split

FORMAT_VERSION = 2
_METADATA_KEYS = ("options", "class_names", "white_level", "input_shape", "processes", "start", "checks")
_LATER_KEYS = ("task", "to_srgb", "source_digests")
"""Metadata that the first manifests lack."""


class DatasetChanged(InputError):
    """The dataset's images differ from those in a run's manifest. The message says how."""


class _SavedSet(NamedTuple):
    digests: Digests
    labels: Labels
    uses: NDArray[np.uint8]
    groups: Indices | None = None
    copy_keys: Digests | None = None
    accepted_labels: Labels | None = None
    suggested_labels: Labels | None = None

    @classmethod
    def of(cls, images: ImageSet, uses: NDArray[np.uint8]) -> "_SavedSet":
        read, accepted, suggested = images.versions or (images.labels, None, None)
        return cls(images.digests, read, uses, images.groups, images.known_copy_keys, accepted, suggested)

    def applied_to(self, images: ImageSet) -> ImageSet:
        """Give the run's near copies and corrections to `images`, which are in the stored order."""
        images = replace(images, known_copy_keys=self.copy_keys)
        if self.accepted_labels is None or self.suggested_labels is None:
            return images
        versions = LabelVersions(self.labels, self.accepted_labels, self.suggested_labels)
        return replace(images, versions=versions).for_scoring()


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
    task: TaskName | None = None
    """None if the run began when single-label was the only task, and groups were not read."""
    to_srgb: bool = False
    source_digests: Mapping[str, str] | None = None
    """For a student: digests of its teacher and its unlabelled images."""

    @classmethod
    def from_split(cls, split: Split, inherited: Lineage, options: Mapping[str, Any]) -> "Manifest":
        data = split.source
        sets = {name: _SavedSet.of(images, split.uses[name]) for name, images in data.sets.items()}
        if options.get("synthetic-data"):
            sets = {}
        return cls(
            sets, inherited, options, [*data.class_names], data.white_level, task=data.task, to_srgb=data.to_srgb
        )

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            with safe_open(path, "numpy") as file:
                metadata, names = json.loads(file.metadata()["run"]), file.keys()
                if metadata["format_version"] <= FORMAT_VERSION:
                    stored = [name for name in SETS if f"{name}.uses" in names]
                    keys = {n: [key for key in _SavedSet._fields if f"{n}.{key}" in names] for n in stored}
                    sets = {n: _SavedSet(**{key: file.get_tensor(f"{n}.{key}") for key in keys[n]}) for n in stored}
                    fields = [field for field in FIELDS if field in IMAGE_FIELDS or f"inherited.{field}" in names]
                    inherited = Lineage(**{field: file.get_tensor(f"inherited.{field}") for field in fields})
                    later = [key for key in _LATER_KEYS if key in metadata]
                    return cls(sets, inherited, **{key: metadata[key] for key in (*_METADATA_KEYS, *later)})
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
        raise InputError(f"{path} has format version {metadata['format_version']}; upgrade treadle")

    def write(self, path: Path) -> None:
        arrays = {f"{name}.{key}": x for name, each in self.sets.items() for key, x in each._asdict().items()}
        arrays |= {f"inherited.{field}": getattr(self.inherited, field) for field in FIELDS}
        metadata = {"format_version": FORMAT_VERSION} | {
            key: getattr(self, key) for key in _METADATA_KEYS + _LATER_KEYS
        }
        contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items() if array is not None}
        files.write_bytes(path, safetensors.numpy.save(contiguous, {"run": json.dumps(metadata)}))

    @property
    def lineage(self) -> Lineage:
        """Every image and group that any of the run's weights may have been trained on."""
        images, groups = [self.inherited.head], [self.inherited.head_groups]
        for each in self.sets.values():
            images.append(each.digests[each.uses == TRAIN])
            if each.groups is not None:
                groups.append(each.groups[(each.uses == TRAIN) & (each.groups != NO_GROUP)].astype(np.uint64))
        return self.inherited.extended(backbone=np.concatenate(images), backbone_groups=np.concatenate(groups))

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
            keys = sets[name].copy_keys
            keys = None if keys is None else np.where(digests == sets[name].digests, keys, digests)
            sets[name] = sets[name]._replace(digests=digests, copy_keys=keys)
        return replace(self, sets=sets)

    def restore_split(self, data: Dataset) -> Split:
        """Rebuild the run's split and image order from `data`, matching by digest so that renamed files still work."""
        if not self.sets:  # Synthetic data
            split = Split.from_dataset(data)
            return split if self.options["validation"] else split.without_validation()
        if data.task != (self.task or "single-label"):
            raise DatasetChanged(f"their labels now make the task {data.task}")
        if list(data.class_names) != self.class_names:
            different = set(data.class_names) ^ set(self.class_names)
            raise DatasetChanged(f"the classes differ in {repr(min(different)) if different else 'their order'}")
        if changed := [name for name in SETS if (name in data.sets) != (name in self.sets)]:
            raise DatasetChanged(f"the {changed[0]} set is {'new' if changed[0] in data.sets else 'gone'}")
        ordered = {name: x.applied_to(_in_stored_order(data.sets[name], x)) for name, x in self.sets.items()}
        source = replace(data.with_sets(ordered), white_level=self.white_level, to_srgb=self.to_srgb)
        source = _with_stored_groups(source, self.sets)
        split = Split(source, {name: stored.uses for name, stored in self.sets.items()})
        return split.without_leaks(self.inherited.seen)  # A repaired image may duplicate one in another set.

    def corrected(self, data: Dataset) -> Dataset:
        """Make the changes that the user accepted for the run to those of its images that `data` has too."""
        if list(data.class_names) != self.class_names or data.task != self.task:
            return data
        sets, changed, dropped = data.sets, 0, 0
        for name, stored in self.sets.items():
            if stored.accepted_labels is None or name not in sets:
                continue
            images, is_dropped = sets[name], stored.uses == DROPPED
            labels, kept = images.labels.copy(), np.ones(len(images), bool)
            edited = is_dropped | differ(stored.labels, stored.accepted_labels)
            # Each stored row edits one image, since identical files may have had different corrections.
            pending = defaultdict[tuple[int, bytes], list[int]](list)
            for row in np.flatnonzero(edited).tolist():
                pending[stored.digests[row], stored.labels[row].tobytes()].append(row)
            for own in np.flatnonzero(np.isin(images.digests, stored.digests[edited])):
                if rows := pending[images.digests[own], images.labels[own].tobytes()]:
                    row = rows.pop()
                    labels[own], kept[own] = stored.accepted_labels[row], not is_dropped[row]
            changed, dropped = changed + differ(labels, images.labels)[kept].sum(), dropped + (~kept).sum()
            sets[name] = replace(images, labels=labels).select(kept)
        if not (changed or dropped) or not sets["train"]:
            return data
        note = f"as in the run, its corrections change {changed:,} labels and drop {dropped:,} images"
        return data.with_sets({name: images for name, images in sets.items() if images}).with_note(note)


def write_split_csv(path: Path, split: Split, folds: Indices | None) -> None:
    """Write split.csv. `folds` has the cross-validation fold of each training image."""
    with (
        files.atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        extra = ["group"] * bool(split.source.group_names) + ["original_label"] * bool(split.source.training.versions)
        writer.writerow(["path", "label", "split", "fold", *extra])
        writer.writerows(_csv_rows(split, folds))


def _csv_rows(split: Split, folds: Indices | None) -> Iterator[list[str]]:
    data, next_folds = split.source, iter(() if folds is None else folds.tolist())

    def row(path: str, label: str, use: str, fold: int = NO_FOLD, group: int = NO_GROUP, read: str = "") -> list[str]:
        label, read = (text if data.task == "regression" else escape_csv_formula(text, "'") for text in (label, read))
        cells = [escape_csv_formula(path, "./"), label, use, "" if fold == NO_FOLD else str(fold + 1)]
        cells += [escape_csv_formula(data.group_names.get(group, ""), "'")] * bool(data.group_names)
        return cells + [read] * bool(data.training.versions)

    for name, images in data.sets.items():
        groups = [NO_GROUP] * len(images) if images.groups is None else images.groups.tolist()
        suggested, versions = images.for_training().labels, images.versions
        for index, (path, use, group) in enumerate(
            zip(data.paths(name), split.uses[name].tolist(), groups, strict=True)
        ):
            fold = next(next_folds, NO_FOLD) if use == TRAIN else NO_FOLD
            label = data.label_text((suggested if use == TRAIN else images.labels)[index])
            yield row(path, label, USES[use], fold, group, data.label_text(versions.read[index]) if versions else "")
    for skipped in data.skipped:
        yield row(data.relative_name(skipped.name), skipped.label, "unreadable", read=skipped.label)


def _with_stored_groups(data: Dataset, stored: Mapping[str, _SavedSet]) -> Dataset:
    """Restore the run's group numbers, which its folds depend on. Groups may be renamed, but not changed."""
    if (data.training.groups is None) != (stored["train"].groups is None):
        raise DatasetChanged("their groups are gone" if data.training.groups is None else "they now have groups")
    if data.training.groups is None:
        return data
    digests = np.concatenate([images.digests for images in data.sets.values()])
    new = np.concatenate([images.groups for images in data.sets.values() if images.groups is not None])
    old = np.concatenate([each.groups for each in stored.values() if each.groups is not None])
    pairs = np.unique(np.stack([unit_keys(digests, old), unit_keys(digests, new)]), axis=1)
    if any(len(np.unique(side)) < len(side) for side in pairs):
        raise DatasetChanged("some are in other groups")
    renamed = zip(old.tolist(), map(data.group_names.get, new.tolist()), strict=True)
    sets = {name: replace(images, groups=stored[name].groups) for name, images in data.sets.items()}
    return replace(data.with_sets(sets), group_names={number: name for number, name in renamed if name})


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
