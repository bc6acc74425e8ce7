"""Scores how unlike the training images an image is, by the Mahalanobis distance of its features.

The features are scaled to unit length, and modelled as one Gaussian whose covariance is a few principal axes plus
isotropic noise (probabilistic PCA). That is small enough to ship, and holds no single image's features.
"""

import base64
import math
from typing import Annotated, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from treadle.vision.data.splits.sampling import NO_FOLD, Indices
from treadle.vision.options.values import Count, Options

Features = NDArray[np.float32]

OUTPUT = "unfamiliarity"
"""The name of the score among an export's outputs."""
FALSE_ALARMS = 0.02
"""The share of new images of the training set's kind that may score above 1."""
MIN_IMAGES = 10
EPSILON = 1e-12
"""Keeps features that are all zero from being divided by zero."""
_MAX_AXES = 128
_IMAGES_PER_AXIS = 5
_ENOUGH_OUT_OF_FOLD = 400
_MIN_VARIANCE = 1e-5
"""The least total variance of the noise. It is about what rounding the features to bfloat16 adds."""
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Gaussian(NamedTuple):
    mean: Features
    axes: Features  # [axes, features]
    variances: Features
    noise: float
    """The variance in each direction that the axes leave."""

    @classmethod
    def fit(cls, features: Features, rank: int) -> "Gaussian":
        unit = _unit(features).astype(np.float64)
        x = (unit - unit.mean(0)) / math.sqrt(len(unit))
        few = len(x) < x.shape[1]  # With fewer images than features, decompose the smaller Gram matrix.
        values, vectors = np.linalg.eigh(x @ x.T if few else x.T @ x)
        rank = min(rank, int(np.count_nonzero(values > _MIN_VARIANCE)))
        noise = max(values[: len(values) - rank].sum(), _MIN_VARIANCE) / (x.shape[1] - rank)
        values, vectors = values[len(values) - rank :], vectors[:, len(values) - rank :]
        axes = (x.T @ vectors / np.sqrt(values) if few else vectors).T
        return cls(unit.mean(0).astype(np.float32), axes.astype(np.float32), values.astype(np.float32), float(noise))

    def squared_distances(self, features: Features) -> Features:
        centred = _unit(features[:, : len(self.mean)]) - self.mean
        along = centred @ self.axes.T
        return np.square(along) @ (1 / self.variances) + np.square(centred - along @ self.axes).sum(1) / self.noise


class Familiarity(Options):
    """A `Gaussian` as the model card stores it, with its variances scaled so that a distance above 1 is unfamiliar."""

    width: Count
    """It reads `features[:, :width]`."""
    mean: str
    """Little-endian float32, in base64."""
    axes: str
    """Little-endian float16, in base64, one axis after another."""
    variances: tuple[_Positive, ...]
    noise: _Positive

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        self.gaussian()
        return self

    @classmethod
    def fit(cls, training: Features, folds: Indices, held_out: Features | None) -> "Familiarity | None":
        """Fit the Gaussian, and set its limit on images that it was not fitted on. Return None if there are too few.

        Those are each fold in turn, and `held_out`. The larger limit counts: a backbone that was trained on the folds
        puts them closer together than it does new images.
        """
        if len(training) < MIN_IMAGES or not np.isfinite(training).all():
            return None
        rank = min(_MAX_AXES, len(training) // _IMAGES_PER_AXIS, training.shape[1] // 2)
        whole, out_of_fold = Gaussian.fit(training, rank), list[float]()
        for fold in np.unique(folds[folds != NO_FOLD]):
            if len(out_of_fold) < _ENOUGH_OUT_OF_FOLD and (folds != fold).any():
                others = Gaussian.fit(training[folds != fold], rank)
                out_of_fold += others.squared_distances(training[folds == fold]).tolist()
        samples = out_of_fold, [] if held_out is None else whole.squared_distances(held_out).tolist()
        if not (limits := [_upper_quantile(sample) for sample in samples if sample]):
            return None
        mean, axes = (
            base64.b64encode(x.tobytes()).decode() for x in (whole.mean.astype("<f4"), whole.axes.astype("<f2"))
        )
        unscaled = cls(
            width=len(whole.mean), mean=mean, axes=axes, variances=whole.variances.tolist(), noise=whole.noise
        )
        return unscaled.with_limit(max(*limits, 1))

    def with_limit(self, limit: float) -> "Familiarity":
        """Return a copy whose scores are divided by `limit`."""
        return self.model_copy(
            update={"variances": tuple(x * limit for x in self.variances), "noise": self.noise * limit}
        )

    def gaussian(self) -> Gaussian:
        mean = np.frombuffer(base64.b64decode(self.mean), "<f4").reshape(self.width)
        axes = np.frombuffer(base64.b64decode(self.axes), "<f2").reshape(len(self.variances), self.width)
        return Gaussian(mean, axes.astype(np.float32), np.array(self.variances, np.float32), self.noise)


def _unit(features: Features) -> Features:
    return features / np.sqrt(np.square(features).sum(1, keepdims=True) + EPSILON)


def _upper_quantile(distances: list[float]) -> float:
    """Return the conformal quantile, which a new image exceeds with probability `FALSE_ALARMS` or less.

    Under 49 images are too few for that, and give their largest distance.
    """
    return sorted(distances)[min(math.ceil((len(distances) + 1) * (1 - FALSE_ALARMS)), len(distances)) - 1]
