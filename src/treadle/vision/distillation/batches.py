"""Adds the teacher's targets to a student's micro-batches, and repeats views so that the teacher runs less often."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engine.core import MicroBatch
from treadle.engine.data import Infeed
from treadle.vision.data.dataset import ImageSet, Labels
from treadle.vision.data.loading.loader import TrainingBatches
from treadle.vision.distillation import unlabelled
from treadle.vision.distillation.teacher import Teacher
from treadle.vision.job import Job


def distinct_updates(job: Job, updates: int) -> int:
    """Return how many of a run's `updates` have new views. They cover every image before any view is repeated."""
    per_pass = (len(job.data.training) + len(job.unlabelled or ())) // job.plan.global_batch
    return min(max(math.ceil(updates / job.recipe.teacher_reuse), per_pass), updates)


def images_of(job: Job) -> ImageSet:
    """Return the labelled and then the unlabelled images, with their row numbers as labels."""
    return unlabelled.joined(*filter(None, (job.data.training, job.unlabelled)))


@dataclass(frozen=True)
class TaughtBatches:
    """Yields (pixels, (labels, whether each image has them, the teacher's targets)).

    With D distinct updates, update u has the views of update u % D. Every second round of them is mirrored if the
    recipe has flips. The teacher's targets are kept in memory as far as they fit, and otherwise computed again.
    Iterate on the training thread, because the teacher needs all of torch's threads.
    """

    views: TrainingBatches
    """Batches of `images_of(job)`, for the updates to run."""
    job: Job
    teacher: Teacher
    labels: Labels
    """The encoded labels of the training images."""

    def __len__(self) -> int:
        return len(self.views)

    def __iter__(self) -> Iterator[Any]:
        return self.own_share(lambda _: True)

    def own_share(self, reads: Callable[[int], bool]) -> Iterator[Any]:
        job, plan = self.job, self.job.plan
        distinct, per_update = distinct_updates(job, job.updates), plan.replicas * plan.accumulation
        known, bytes_left = dict[tuple[int, int], Tensor](), job.recipe.cache_mib << 20
        for repeat, group in itertools.groupby(self.views.updates, lambda update: update // distinct):
            updates = [update % distinct for update in group]
            views = replace(self.views, updates=range(updates[0], updates[-1] + 1))
            with Infeed(views, lambda x: MicroBatch(x[0], x[1], len(x[0])), 2 * plan.replicas, reads) as infeed:
                for key, batch in zip(itertools.product(updates, range(per_update)), infeed, strict=True):
                    if not batch.samples:  # Another process reads it.
                        yield None
                        continue
                    pixels = torch.as_tensor(batch.inputs)
                    if (targets := known.get(key)) is None:
                        targets = self.teacher.targets(pixels)
                        if distinct < job.updates and targets.nbytes <= bytes_left:
                            known[key], bytes_left = targets, bytes_left - targets.nbytes
                    pixels = pixels.flip(2) if job.recipe.flip and repeat % 2 else pixels
                    yield pixels, (*self._labels(batch.target, targets), targets)

    def _labels(self, rows: Any, targets: Tensor) -> tuple[Any, Any]:
        """Look up the labels of rows, or of mixed pairs of rows. A pair has labels only if both its images have.

        The others get the teacher's prediction, which only the training metrics use.
        """
        sides = rows[:2] if isinstance(rows, tuple) else (rows,)
        is_labelled = np.max(sides, 0) < len(self.labels)
        outputs = targets[~is_labelled, : len(self.job.data.class_names)].numpy()
        predicted = {"single-label": outputs.argmax(1), "multi-label": outputs > 0, "regression": outputs}
        labels = [self.labels[side * is_labelled] for side in sides]
        for each in labels:
            each[~is_labelled] = predicted[self.job.data.task]
        return (*labels, rows[2]) if isinstance(rows, tuple) else labels[0], is_labelled
