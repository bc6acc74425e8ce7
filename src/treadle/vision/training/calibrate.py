"""Fits a finished model's temperature and its test for unfamiliar images."""

import math
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.engine.core import backend_flags
from treadle.vision.data.dataset import ImageSet, Labels
from treadle.vision.data.loading.decode import UnreadableImage
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader
from treadle.vision.data.splits.sampling import Indices, balanced_order, strata, uniform
from treadle.vision.job import Job
from treadle.vision.networks.familiarity import Familiarity
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import Network
from treadle.vision.scoring import calibration
from treadle.vision.scoring.records import Floats

MAX_TRAINING_IMAGES, MAX_VALIDATION_IMAGES = 2000, 1000
_MIN_TRAINING_IMAGES = 500
_PIXELS_IN_BATCH = 8 * 224 * 224


def temperature(card: ModelCard, logits: Floats, labels: Labels) -> float:
    return 1 if card.task == "regression" else calibration.fit_temperature(logits, labels)


def training_rows(job: Job, count: int = MAX_TRAINING_IMAGES) -> Indices:
    """Return a sample that is balanced over the classes, so that the rare ones are familiar too."""
    images = job.data.training
    return np.sort(balanced_order(strata(images.labels), images.digests, job.recipe.seed)[:count])


def validation_rows(job: Job, images: ImageSet) -> Indices:
    order = np.argsort(uniform(images.digests, job.recipe.seed, "calibration"), kind="stable")
    return np.sort(order[:MAX_VALIDATION_IMAGES])


def from_images(job: Job, network: Network, decoders: DecodePool) -> ModelCard:
    """Return the calibrated card, from a pass over samples of the images. It runs on one process.

    A test set is not used, since nothing may be chosen on it.
    """
    card, count = network.card.uncalibrated(), len(network.card.class_names)
    scale, held_out, familiarity = 1.0, None, None
    if images := job.data.validation:
        images = images.select(validation_rows(job, images))
        rows, results = _run(network, images, decoders)
        if len(rows):
            scale, held_out = temperature(card, results[:, :count], images.labels[rows]), results[:, count:]
    if network.has_features:
        trained = job.updates * job.plan.global_batch  # After a short run, a smaller sample keeps this pass short too.
        sample = training_rows(job, min(max(trained // 8, _MIN_TRAINING_IMAGES), MAX_TRAINING_IMAGES))
        rows, results = _run(network, job.data.training.select(sample), decoders)
        familiarity = Familiarity.fit(results[:, count:], job.folds[sample[rows]], held_out)
    return card.calibrated(scale, familiarity)


@torch.no_grad()
@backend_flags("32.32")
def _run(network: Network, images: ImageSet, decoders: DecodePool) -> tuple[Indices, NDArray[np.float32]]:
    """Return the rows that could be read, and their logits followed by any features.

    A short run may not have come to a damaged image, which must not cost it its model now.
    """
    reader, rows, results = ImageReader(images, network.card.preprocessing, decoders), list[int](), []
    function = network.logits_and_features if network.has_features else network.logits
    size = min(max(_PIXELS_IN_BATCH // math.prod(network.card.shape[:2]), 1), 256)
    for batch in np.array_split(np.arange(len(images)), math.ceil(len(images) / size)):
        with suppress(UnreadableImage):
            pixels = torch.tensor(reader.read(batch), dtype=torch.float32, device=network.head[0].device)
            results.append(function(pixels).float().cpu().numpy())
            rows += batch.tolist()
    return np.array(rows, np.int64), np.concatenate(results) if results else np.empty((0, 0), np.float32)
