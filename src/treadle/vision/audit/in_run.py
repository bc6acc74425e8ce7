"""The findings that a run's report shows. They need no more than the run has computed, and a pass over thumbnails."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from treadle.vision.audit import copies, label_noise, page, pictures
from treadle.vision.audit.findings import Finding, Pool, likeliest_first
from treadle.vision.audit.out_of_fold import comparable
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.similarity import near_copies
from treadle.vision.data.splits.split import DROPPED, TRAIN, Split
from treadle.vision.job import Job
from treadle.vision.scoring.task import Task

Judged = Sequence[tuple[ImageSet, Tensor]]
"""Sets of images, each with the outputs of a model that did not train on them."""

_LIMITS = page.Limits(labels=12, others=4)
_MAX_THUMBNAILS = 5000
"""With more images, or a time limit, the report has only the near copies that the split has looked for."""


def section(job: Job, task: Task, held_out: Judged) -> dict[str, Any] | None:
    """Return what findings.html shows."""
    if job.recipe.synthetic_data:
        return None
    pool = _as_used(job.split)
    findings = list(pictures.unreadable(pool))
    if len(pool.images) <= _MAX_THUMBNAILS and not job.recipe.time_limit:
        pool = pool.with_images(near_copies.with_keys(pool.data, pool.images))
        findings += pictures.blanks(pool)
    else:
        keys = np.concatenate([images.copy_keys for images in pool.data.sets.values()])
        pool = pool.with_images(replace(pool.images, known_copy_keys=keys))
    findings += [*copies.find(pool), *_labels(pool, task, held_out)]
    return page.content(pool, likeliest_first(findings), _LIMITS)


def _as_used(split: Split) -> Pool:
    """Return the images with the labels that the run gave them, so that what it has corrected is not found again."""
    sets = {}
    for name, images in split.source.sets.items():
        labels, uses = images.labels.copy(), split.uses[name]
        labels[uses == TRAIN] = images.for_training().labels[uses == TRAIN]
        if (uses != DROPPED).any():
            sets[name] = replace(images, labels=labels).select(uses != DROPPED)
    return Pool.of(split.source.with_sets(sets))


def _labels(pool: Pool, task: Task, held_out: Judged) -> list[Finding]:
    if sum(len(images) for images, _ in held_out) < label_noise.MIN_IMAGES:
        return []
    digests, first = np.unique(np.concatenate([images.digests for images, _ in held_out]), return_index=True)
    outputs = np.concatenate([comparable(pool, task, outputs) for _, outputs in held_out])[first]
    rows = np.flatnonzero(np.isin(pool.images.digests, digests))
    outputs, labels = outputs[np.searchsorted(digests, pool.images.digests[rows])], pool.images.labels[rows]
    return list(label_noise.fit(pool.data, outputs, labels).findings(outputs, labels, rows))
