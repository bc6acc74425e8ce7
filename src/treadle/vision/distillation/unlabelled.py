"""Finds the images of `--unlabelled` that a student may train on, and joins them to the labelled ones."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data import groups
from treadle.vision.data.dataset import NO_GROUP, Dataset, ImageSet, Item
from treadle.vision.data.formats import folders
from treadle.vision.data.loading import decode
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.reader import ImageReader
from treadle.vision.data.similarity import near_copies
from treadle.vision.data.splits.identity import with_digests
from treadle.vision.data.splits.split import DROPPED, TRAIN, VALIDATION
from treadle.vision.job import Job

_CHECKED_SIDE = 32


def find(job: Job, folder: Path) -> tuple[ImageSet, list[str]]:
    """Return the usable images, and notes on the others. They are sorted by digest, so their names may change."""
    if not (paths := folders.list_images(folder, []) if folder.is_dir() else []):
        raise InputError(f"unlabelled={folder} is not a folder with images in it; name one, or leave it out")
    readable = _readable(paths, skip=job.recipe.skip_unreadable)
    images = ImageSet.from_items(readable, [0] * len(readable))
    source = job.split.source
    own = replace(source, training=images, validation=None, test=None, root=folder)
    images = with_digests(own).training if images else replace(images, known_digests=source.training.digests[:0])
    images = images.select(np.unique(images.digests, return_index=True)[1])
    if pattern := job.recipe.group_pattern:
        images = groups.from_pattern(replace(own, training=images), pattern, required=True).training

    # Every image that does not train is protected, since `evaluate` may score it even if this run does not.
    held = [source.sets[name].select(uses != TRAIN) for name, uses in job.split.uses.items() if name != "train"]
    is_held = (job.split.uses["train"] == VALIDATION) | np.isin(source.training.digests, job.inherited.held_out)
    held.append(source.training.select(is_held))
    digests = _as_stored(images, source)
    held_digests = np.concatenate([job.inherited.held_out, *(each.digests for each in held)])
    reasons = {
        "they are labelled training images": np.isin(digests, job.data.training.digests),
        "they are copies of held-out images": np.isin(digests, held_digests) | _near_copies(own, images, held),
        "the corrections drop them": np.isin(digests, job.split.digests(DROPPED)),
        "their groups are held out": _share_groups(images, held),
    }
    notes, kept = [], np.ones(len(images), bool)
    for reason, mask in reasons.items():
        if count := np.count_nonzero(kept & mask):
            notes.append(f"{count:,} unlabelled images are left out, since {reason}")
        kept &= ~mask
    if skipped := len(paths) - len(readable):
        notes.append(f"{skipped:,} unlabelled images are left out, since they cannot be read")
    if not kept.any():
        raise InputError(f"no image of {folder} can be used: {'; '.join(notes)}; add others, or leave out --unlabelled")
    if source.group_names and not pattern:
        notes.append("the unlabelled images have no groups; make sure that none belongs to a held-out group")
    return images.select(kept), [f"unlabelled: {np.count_nonzero(kept):,} images of {folder}", *notes]


def joined(*sets: ImageSet) -> ImageSet:
    """Return the images of all the sets in order, each with its row number as its label."""
    count = sum(map(len, sets))
    if len(sets) == 1:
        return ImageSet(sets[0].items, np.arange(count), sets[0].rows, sets[0].digests)
    items = np.fromiter((item for images in sets for item in images.take(slice(None))), object, count)
    return ImageSet(items, np.arange(count), known_digests=np.concatenate([images.digests for images in sets]))


def _readable(paths: list[str], *, skip: bool) -> list[str]:
    """Check them all now, because a run that stopped at a bad image could not resume without it."""

    def is_readable(item: Item) -> bool:
        try:
            decode.load(item, _CHECKED_SIDE, to_srgb=False)
        except decode.UnreadableImage as error:
            if not skip:
                raise InputError(f"{error}; --skip-unreadable leaves it out") from None
            return False
        return True

    with DecodePool() as decoders:
        return [path for path, is_good in zip(paths, decoders.map(is_readable, paths), strict=True) if is_good]


def _as_stored(images: ImageSet, data: Dataset) -> NDArray[np.uint64]:
    """Return the digests that the images would have in `data`. A dataset of arrays hashes pixels, and not files."""
    if data.training.is_encoded or not images:
        return images.digests
    with DecodePool() as decoders:
        reader = ImageReader(images, decode.Preprocessing(data.training.items.shape[1:]), decoders)
        pixels = ImageSet(reader.read(np.arange(len(images))), images.labels)
    return with_digests(replace(data, training=pixels, validation=None, test=None)).training.digests


def _near_copies(data: Dataset, images: ImageSet, held: list[ImageSet]) -> NDArray[np.bool_]:
    """Return which of `images` are resized or recompressed copies of an image in `held`."""
    if not (images and any(held)):
        return np.zeros(len(images), bool)
    both = joined(images, *held)
    keys = near_copies.with_keys(data, replace(both, labels=np.zeros_like(both.labels))).copy_keys
    return np.isin(keys[: len(images)], keys[len(images) :])


def _share_groups(images: ImageSet, held: list[ImageSet]) -> NDArray[np.bool_]:
    known = [each.groups for each in held if each.groups is not None]
    if images.groups is None or not known:
        return np.zeros(len(images), bool)
    return np.isin(images.groups, np.concatenate(known)) & (images.groups != NO_GROUP)
