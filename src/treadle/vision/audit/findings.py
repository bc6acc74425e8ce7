"""`Finding`, one thing that may be wrong with an image, and `Pool`, the images of all sets that findings refer to."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from treadle.vision.data.dataset import Dataset, ImageSet
from treadle.vision.data.lists.corrections import Action
from treadle.vision.data.splits.sampling import Indices

Problem = Literal["label", "conflict", "leak", "duplicate", "outlier", "blank", "unreadable"]
TITLES: dict[Problem, str] = {
    "label": "Likely wrong labels",
    "conflict": "Copies under different labels",
    "leak": "Copies in different sets",
    "duplicate": "Duplicates",
    "outlier": "Outliers",
    "blank": "Blank images",
    "unreadable": "Unreadable files",
}


@dataclass(frozen=True)
class Finding:
    problem: Problem
    row: int
    """The image's position in the pool. For an unreadable file, that in the dataset's `skipped`."""
    score: float
    """From 0 to 1, how likely the problem is."""
    detail: str
    action: Action = "keep"
    suggestion: Any = None
    """The label that the image probably has, encoded as the dataset's are."""
    other: int | None = None
    """The position of the image that this one is a copy of."""


@dataclass(frozen=True)
class Pool:
    """A dataset's sets, one after another."""

    data: Dataset
    images: ImageSet

    @classmethod
    def of(cls, data: Dataset) -> "Pool":
        sets = list(data.sets.values())
        items = np.concatenate([images.take(slice(None)) for images in sets])
        labels, digests = (np.concatenate([getattr(x, name) for x in sets]) for name in ("labels", "digests"))
        groups = [images.groups for images in sets if images.groups is not None]
        return cls(data, ImageSet(items, labels, None, digests, np.concatenate(groups) if groups else None))

    def with_images(self, images: ImageSet) -> "Pool":
        return replace(self, images=images)

    @cached_property
    def set_numbers(self) -> Indices:
        return np.repeat(np.arange(len(self.data.sets)), [*map(len, self.data.sets.values())])

    @cached_property
    def paths(self) -> list[str]:
        return [path for name in self.data.sets for path in self.data.paths(name)]

    def set_name(self, row: int) -> str:
        return [*self.data.sets][self.set_numbers[row]]

    def label(self, row: int) -> str:
        return self.data.label_text(self.images.labels[row])

    def record(self, finding: Finding) -> dict[str, Any]:
        """Return the object that `--format jsonl` prints."""
        data, row, other = self.data, finding.row, finding.other
        if finding.problem == "unreadable":
            path, label, place = data.relative_name(data.skipped[row].name), data.skipped[row].label, {}
        else:
            path, label, place = self.paths[row], self.label(row), {"set": self.set_name(row)}
        record: dict[str, Any] = {"path": path, "problem": finding.problem, "label": label}
        record |= {} if finding.suggestion is None else {"suggestion": data.label_text(finding.suggestion)}
        record |= {"action": finding.action, "score": round(finding.score, 4), **place}
        if other is not None:
            record |= {"other": self.paths[other], "other_label": self.label(other), "other_set": self.set_name(other)}
        return record | {"detail": finding.detail}


def likeliest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.score)


def by_problem(findings: Iterable[Finding]) -> dict[Problem, list[Finding]]:
    grouped: dict[Problem, list[Finding]] = {problem: [] for problem in TITLES}
    for finding in findings:
        grouped[finding.problem].append(finding)
    return grouped
