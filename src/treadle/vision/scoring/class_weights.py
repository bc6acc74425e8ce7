"""How the training loss treats classes of unequal size (`--class-weights`)."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from treadle.vision.data.dataset import Dataset
from treadle.vision.options.tasks import weights_by_class


class Balance(NamedTuple):
    """Changes to the training loss, with a number for each class. Predictions and scores use neither."""

    weights: tuple[float, ...] = ()
    """Multiplies the loss of a class's images or, with several labels, of a label's positives."""
    offsets: tuple[float, ...] = ()
    """Added to the logits. Offsets that explain the class frequencies leave the model no reason to learn them."""


UNWEIGHTED = Balance()


def for_training(setting: str | Mapping[str, float], data: Dataset) -> Balance:
    """Return what `--class-weights` means for the training set."""
    labels, is_single = data.training.labels, data.task == "single-label"
    if setting == "none" or (setting == "auto" and not is_single):
        return UNWEIGHTED
    counts = np.bincount(labels, minlength=len(data.class_names)) if is_single else labels.sum(0, np.int64)
    nonzero = counts.clip(min=1)
    if setting == "auto":
        offsets = np.log(nonzero / nonzero.mean())
        return Balance(offsets=tuple(offsets.tolist())) if offsets.any() else UNWEIGHTED
    if isinstance(setting, str):
        weights = 1 / nonzero if is_single else (len(labels) - counts).clip(min=1) / nonzero
    else:
        weights = np.array(weights_by_class(setting, data))
    # The mean weight of an image stays 1, so the learning rate and the penalties keep their meaning.
    return Balance(weights=tuple((weights * len(labels) / (weights @ counts) if is_single else weights).tolist()))
