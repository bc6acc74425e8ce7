"""Notices identical images that have different labels."""

import numpy as np

from treadle.vision.data.dataset import differ
from treadle.vision.data.splits.split import DROPPED, Split


def describe(split: Split) -> str | None:
    """Return a line on the images that a run uses under more than one label, if there are any."""
    data, kept = split.source, {name: np.flatnonzero(uses != DROPPED) for name, uses in split.uses.items()}
    sets = [images.for_training().select(kept[name]) for name, images in data.sets.items()]
    digests, labels = np.concatenate([x.digests for x in sets]), np.concatenate([x.labels for x in sets])
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    if not len(rows := np.flatnonzero(differ(labels, labels[first[inverse]]))):
        return None

    def name(row: int) -> str:
        starts = np.cumsum([0, *map(len, sets)])
        number = int(np.searchsorted(starts, row, "right")) - 1
        return data.relative_name(sets[number].name(row - starts[number]))

    count, example = np.isin(digests, digests[rows]).sum(), f"{name(first[inverse[rows[0]]])} and {name(rows[0])}"
    return f"{count:,} identical images have different labels, such as {example}; `treadle audit` lists them"
