"""Chooses the images that calibrate an export, and those that score it. Their number is bounded."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision import evaluation
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader
from treadle.vision.data.splits import sampling
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.inference.predictor import Predictor
from treadle.vision.options.config import Options

CALIBRATION_IMAGES = 64
SCORED_IMAGES = 500


@dataclass(frozen=True)
class Sample:
    chosen: evaluation.EvalSet
    total: int
    """The number of images that it was drawn from."""
    why_not_held_out: str | None = None
    """If set, these are training images, which can show only whether two models agree."""

    @property
    def description(self) -> str:
        count = len(self.chosen.images)
        return f"{count:,}{f' of the {self.total:,}' * (count < self.total)} images of {self.chosen.description}"


def for_scoring(predictor: Predictor, given: Options) -> Sample:
    try:
        found = evaluation.select_images(predictor, given, None)
        reason = "the run was cross-validated, and its final model was fitted on all images" if found.folds else None
    except evaluation.NothingHeldOut:
        reason = "none of these images was held out"
    if reason:
        found = evaluation.select_images(predictor, given, "train")
    order = np.argsort(sampling.uniform(found.images.digests, 0, "export"), kind="stable")
    return Sample(replace(found, images=found.images.select(np.sort(order[:SCORED_IMAGES]))), len(order), reason)


def for_calibration(predictor: Predictor, given: Options) -> NDArray[np.uint8]:
    """Return the pixels of training images, from all classes alike."""
    try:
        images = evaluation.select_images(predictor, given, "train").images
    except InputError as error:
        cause = str(error).removesuffix("; leave out --split")
        raise InputError(f"--int8 needs training images to calibrate on, but {cause}") from None
    if lineage := predictor.card.lineage:  # A run that did not train has seen none, and then all images are found.
        held_out = np.isin(images.digests, Lineage.from_dict(lineage, predictor.path).held_out)
        images = images if held_out.all() else images.select(~held_out)
    order = sampling.balanced_order(sampling.strata(images.labels), images.digests, 0)
    with DecodePool() as decoders:
        return ImageReader(images, predictor.card.preprocessing, decoders).read(order[:CALIBRATION_IMAGES])
