"""Judges every label by models that trained neither on its image, nor on that image's copies or group."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.vision.audit import label_noise
from treadle.vision.audit.class_similarity import ClassSimilarity
from treadle.vision.audit.findings import Finding, Pool
from treadle.vision.data.splits import grouped
from treadle.vision.data.splits.sampling import NO_FOLD, Indices, assign_folds, balanced_order, strata
from treadle.vision.scoring.task import Task
from treadle.vision.transfer.linear_probe import LinearProbe
from treadle.vision.transfer.phases import PROBE_IMAGES

_FOLDS = 10
_BUDGET = 1e8
"""Multiplications per update, for `LinearProbe.choose`."""
_MIN_WEIGHT = 0.02
_LOGIT_SPREAD = 1.5
"""The usual standard deviation of an image's logits. Fitting the sharpness starts from this."""


class Judge:
    """Fits its probes on `sample`, and then judges any of the pool's images by the probe of its fold.

    The sample has only training images. Otherwise held-out labels would reach a model through its `auto` rows.
    """

    def __init__(self, pool: Pool, task: Task, seed: int) -> None:
        images, self._pool, self._task = pool.images, pool, task
        self._strata = strata((training := pool.data.training).labels)  # They come first in the pool.
        self.sample = np.sort(balanced_order(self._strata, training.digests, seed)[:PROBE_IMAGES])
        if images.groups is None:
            self.folds = assign_folds(strata(images.labels), images.copy_keys, _FOLDS, seed)
            if pool.data.task != "single-label":  # A label that is alone in its stratum is among the likeliest errors.
                self.folds[self.folds == NO_FOLD] = 0
        else:
            self.folds = grouped.Units(images).folds(_FOLDS, seed, np.zeros(len(images), np.int64))
        in_sample = self.folds[self.sample]
        self._numbers = np.unique(in_sample[in_sample != NO_FOLD])
        has_choice = pool.data.task != "single-label" or len(np.unique(training.labels)) > 1
        self.can_judge = (
            has_choice and len(self._numbers) > 1 and (in_sample != NO_FOLD).sum() >= label_noise.MIN_IMAGES
        )

    def fit(self, features: Tensor, widths: Sequence[int]) -> None:
        data, labels, folds = self._pool.data, self._pool.images.labels[self.sample], self.folds[self.sample]
        sampled, judged = self._strata[self.sample], folds != NO_FOLD
        weights = np.bincount(self._strata)[sampled] / np.bincount(sampled)[sampled]
        self._width, self._similarity = widths[0], None
        if data.task == "single-label":  # The probe gives little weight to the labels that the neighbours doubt.
            values = features[:, : self._width].numpy()
            self._similarity = ClassSimilarity(values, labels, folds, len(data.class_names))
            cosines = self._similarity(values, folds)[judged]
            logits = cosines * (scale := _LOGIT_SPREAD / max(cosines.std(1).mean(), 1e-9))
            noise = label_noise.fit(data, logits, labels[judged])
            self._similarity_scale = scale * noise.sharpness
            weights[judged] *= (1 - noise.wrong(logits, labels[judged])[:, 0]).clip(min=_MIN_WEIGHT)
        probe = LinearProbe(self._task, features, labels, weights)
        self._heads = probe.fit(probe.choose(folds, widths, _BUDGET), [folds == x for x in self._numbers])[1:]
        self._noise = label_noise.fit(data, self._outputs(features, folds)[judged], labels[judged])

    def findings(self, features: Tensor, rows: Indices) -> Iterator[Finding]:
        judged = np.isin(self.folds[rows], self._numbers)
        outputs = self._outputs(features, self.folds[rows])[judged]
        return self._noise.findings(outputs, self._pool.images.labels[rows[judged]], rows[judged])

    def _outputs(self, features: Tensor, folds: Indices) -> label_noise.Floats:
        outputs = torch.zeros(len(features), len(self._task.names))
        for number, head in zip(self._numbers, self._heads, strict=True):
            rows = torch.from_numpy(folds == number)
            outputs[rows] = head(features[rows])
        by_probe = comparable(self._pool, self._task, outputs)
        if self._similarity is None:
            return by_probe
        return (by_probe + self._similarity_scale * self._similarity(features[:, : self._width].numpy(), folds)) / 2


def comparable(pool: Pool, task: Task, outputs: Tensor) -> label_noise.Floats:
    """Return a model's outputs in the form that `label_noise` takes."""
    values = outputs.double().numpy()
    return task.activation(values) if pool.data.task == "regression" else values
