"""Rewrites a dataset's labels in terms of a model's outputs, matching them by name."""

from collections.abc import Sequence

import numpy as np

from treadle.errors import InputError
from treadle.vision.data.dataset import Dataset, Labels, TaskName
from treadle.vision.data.names import ClassIndex


def for_model(task: TaskName, names: Sequence[str], data: Dataset, labels: Labels) -> Labels:
    """Return `labels`, which are from `data`, for a model with the outputs `names`."""
    index_of = ClassIndex(names, "the model")
    if data.task == "single-label" and task != "regression":
        classes = _classes(index_of, names, data, labels)
        return classes if task == "single-label" else (classes[:, None] == np.arange(len(names))).astype(np.uint8)
    if data.task != task:
        raise InputError(f"the model is for {task}, but {data.description} has labels for {data.task}")
    if task == "regression":
        if len(names) == len(data.class_names) == 1:
            return labels
        column_of = ClassIndex(data.class_names, data.description)
        return labels[:, [column_of(name, "the model") for name in names]]
    matched = np.zeros((len(labels), len(names)), np.uint8)
    for column in np.flatnonzero(labels.any(0)):
        matched[:, index_of(data.class_names[column], data.description)] |= labels[:, column]
    return matched


def _classes(index_of: ClassIndex, names: Sequence[str], data: Dataset, labels: Labels) -> Labels:
    # If the dataset's class names are all numbers and the model's are not, they are indices of the model's classes.
    numbered = all(name.isascii() and name.isdigit() for name in data.class_names) and not any(map(str.isdigit, names))
    classes = np.zeros(len(data.class_names), np.int64)
    for label in np.unique(labels):
        name = data.class_names[label]
        classes[label] = int(name) if numbered and int(name) < len(names) else index_of(name, data.description)
    return classes[labels]
