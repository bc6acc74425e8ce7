"""Checks a job's teacher, and adds the unlabelled images to the job. It loads neither torch nor Keras."""

import hashlib
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from xxhash import xxh3_128

from treadle.errors import InputError
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.splits.lineage import group_hashes
from treadle.vision.data.splits.manifest import Manifest
from treadle.vision.distillation import unlabelled
from treadle.vision.job import Job
from treadle.vision.run_files.directory import RunDirectory, model_in

_MIN_UPDATES_PER_EPOCH = 12
"""A teacher has something new to say about every view, so a small dataset gains from more passes."""


def teacher_file(teacher: Path) -> Path:
    """Return the model file that `--teacher` names."""
    if not teacher.exists():
        raise InputError(f"teacher={teacher} does not exist; give --teacher a run directory or its model file")
    model, run = model_in(teacher), RunDirectory(teacher)
    if run.config_file.exists() and not run.finished:
        raise InputError(f"the teacher's run in {teacher} has not finished; wait for it, or run `{run.resume_command}`")
    return model


class Sources:
    """What a student learns from besides its labels. They are read once, for all the jobs that a run considers."""

    def __init__(self, job: Job) -> None:
        assert job.recipe.teacher
        with teacher_file(job.recipe.teacher).open("rb") as file:
            self._digests = {"teacher": hashlib.file_digest(file, xxh3_128).hexdigest()}
        self._images: ImageSet | None = None
        self._notes: list[str] = []
        if job.recipe.unlabelled:
            self._images, self._notes = unlabelled.find(job, job.recipe.unlabelled)
            self._digests["unlabelled"] = xxh3_128(self._images.digests.astype("<u8").tobytes()).hexdigest()

    def added_to(self, job: Job, user_set: Container[str]) -> Job:
        """Return the job with epochs that include the unlabelled images, which count as trained on from the start."""
        recipe, inherited = job.recipe, job.inherited
        per_pass = max((len(job.data.training) + len(self._images or ())) // job.plan.global_batch, 1)
        is_free = "num-epochs" not in user_set and "weight-updates-per-epoch" not in user_set
        if is_free and job.recipe_name.startswith(("distil", "fine_tune")):
            updates = _MIN_UPDATES_PER_EPOCH if per_pass < _MIN_UPDATES_PER_EPOCH else -1
            recipe = recipe.model_copy(update={"weight_updates_per_epoch": updates})
        if self._images:
            inherited = inherited.extended(backbone=self._images.digests, backbone_groups=group_hashes(self._images))
        return replace(
            job,
            recipe=recipe,
            data=replace(job.data, notes=(*job.data.notes, *self._notes)),
            updates_per_epoch=per_pass if recipe.weight_updates_per_epoch < 0 else recipe.weight_updates_per_epoch,
            inherited=inherited,
            unlabelled=self._images,
            source_digests=self._digests,
        )


def check_unchanged(job: Job, manifest: Manifest, run: Path) -> None:
    """Refuse to resume with another teacher or other unlabelled images. Both may have been moved or renamed."""
    before, now = manifest.source_digests or {}, job.source_digests or {}
    for flag, what in {"teacher": "teacher", "unlabelled": "set of unlabelled images"}.items():
        if flag not in before and flag in now:
            raise InputError(f"the run in {run} has no {what}; it cannot resume with --{flag}")
        if before.get(flag) != now.get(flag):
            found = getattr(job.recipe, flag)
            cause = f"{found} is not the {what}" if found else f"its config.yaml no longer names the {what}"
            raise InputError(
                f"{cause} that the run in {run} began with; restore it, or give its location with --{flag}"
            )
