"""Audits a dataset: reads it as `treadle train` does, and collects every kind of finding."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from treadle.errors import InputError
from treadle.vision.audit import copies, pictures
from treadle.vision.audit.findings import Finding, Pool, likeliest_first
from treadle.vision.data.similarity import near_copies
from treadle.vision.job import find_data
from treadle.vision.options.config import Options
from treadle.vision.options.recipe import Recipe
from treadle.vision.options.values import NO_WEIGHTS

if TYPE_CHECKING:
    from treadle.vision.audit.backbone import Progress

log = logging.getLogger("treadle")

_CHUNK = 4096


def read(options: Options) -> Pool:
    """Return the readable images of all sets. This loads no torch."""
    recipe = Recipe.from_options(options | {"skip-unreadable": True})
    if not (recipe.dataset_path or recipe.dataset):
        raise InputError("name the images to audit: `treadle audit DATA`")
    if recipe.weights == NO_WEIGHTS:
        raise InputError(f"weights={NO_WEIGHTS} cannot tell pictures apart; leave it out, or name a pretrained model")
    return Pool.of(find_data(recipe, replace(recipe.reading, lenient=True)))


def audit(pool: Pool, options: Options, progress: "Progress") -> list[Finding]:
    """Return the findings, likeliest first."""
    pool = pool.with_images(near_copies.with_keys(pool.data, pool.images))
    blanks = list(pictures.blanks(pool))
    is_blank = {finding.row for finding in blanks}
    by_model = (finding for finding in _from_features(pool, options, progress) if finding.row not in is_blank)
    return likeliest_first([*pictures.unreadable(pool), *blanks, *copies.find(pool), *by_model])


def _from_features(pool: Pool, options: Options, progress: "Progress") -> Iterator[Finding]:
    """Only the probe's sample of the features is in memory at once."""
    from treadle.vision.audit.backbone import Backbone
    from treadle.vision.audit.out_of_fold import Judge
    from treadle.vision.data.loading.decode_pool import DecodePool

    images, done = pool.images, 0
    training = replace(pool.data.training, known_copy_keys=images.copy_keys[: len(pool.data.training)])
    with DecodePool() as decoders:
        backbone = Backbone(options, replace(pool.data, training=training), decoders, progress)
        if seen := int(backbone.lineage.in_backbone(images).sum()):
            log.warning(
                "the weights were fine-tuned on %d of these images, so may have learnt their wrong labels", seen
            )
        judge, widths = Judge(pool, backbone.network.task, backbone.seed), backbone.network.feature_widths
        if not judge.can_judge:
            log.warning("labels are not judged, since there are too few images, groups or classes")
        others = np.setdiff1d(np.arange(len(images)), judge.sample)
        vectors = np.empty((len(images), widths[0]), np.int8)
        for rows in (judge.sample, *(others[start : start + _CHUNK] for start in range(0, len(others), _CHUNK))):
            features = backbone.features(images.select(rows), done, len(images))
            vectors[rows] = pictures.directions(features[:, : widths[0]].numpy())
            if judge.can_judge and not done:
                judge.fit(features, widths)
            yield from judge.findings(features, rows) if judge.can_judge else ()
            done += len(rows)
    yield from pictures.outliers(pool, vectors)
