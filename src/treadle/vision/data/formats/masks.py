"""Tells segmentation masks from the images that they annotate, as in `CLASS/masks/x.png` and `CLASS/x_mask.png`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from treadle.errors import InputError
from treadle.vision.data.loading import decode
from treadle.vision.data.names import slashed

_WORDS = ("mask", "segmentation", "seg", "gt", "groundtruth", "ground_truth", "ground truth", "label", "annotation")
_MASK_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})s?(?![a-z])")
_MASK_AFFIX = re.compile(rf"[-_. ]*{_MASK_WORD.pattern}([-_. ]*\d+$)?")
_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_SAMPLE_SIZE = 3


def find_masks(images: Sequence[str], folder: Path) -> set[str]:
    """Return the segmentation masks among the images of one class.

    Names alone cannot decide: `alice_mask.jpg` beside `alice.jpg` may be a photograph of Alice wearing a mask.
    """
    start = len(str(folder)) + 1
    text = "\n".join([path[start:] for path in images]).lower()
    if not any(word in text for word in _WORDS):
        return set()
    groups: dict[str, list[str]] = {}
    for path in images:
        groups.setdefault(match[0] if (match := _MASK_WORD.search(path[start:].lower())) else "", []).append(path)
    if not (photos := groups.pop("", None)):
        return set()
    return {path for group in groups.values() if _are_masks_of(group, photos) for path in group}


def refuse_mask_class(classes: Mapping[Path, Sequence[str]]) -> None:
    """Raise if a class folder, such as `masks/`, holds the masks of the other classes' images."""
    for folder, images in classes.items():
        if _MASK_WORD.fullmatch(folder.name.lower()):
            others = [path for other, paths in classes.items() if other != folder for path in paths]
            if others and _names_match(images, others) and _are_masks_of(images, others):
                raise InputError(
                    f"{folder} holds segmentation masks of the other images, not a class; move it out of the dataset"
                )


def _are_masks_of(candidates: Sequence[str], photos: Sequence[str]) -> bool:
    paired = _names_match(candidates, photos)
    folder, photo_folder = PurePath(candidates[0]).parent, PurePath(photos[0]).parent
    siblings = folder != photo_folder and folder.parent == photo_folder.parent
    if paired and siblings and photo_folder.name.lower() in _IMAGE_FOLDERS:
        return True
    # If the file names do not pair up, require at least one candidate mask for every two photos.
    as_many = 2 * len(candidates) >= len(photos)
    return _have_few_levels(candidates) and (paired or (as_many and not _have_few_levels(photos)))


def _names_match(candidates: Sequence[str], photos: Sequence[str]) -> bool:
    stems = set(map(_stem, photos))
    paired = (stem in stems or _MASK_AFFIX.sub("", stem).strip("-_. ") in stems for stem in map(_stem, candidates))
    return 2 * sum(paired) > len(candidates)


def _stem(path: str) -> str:
    return slashed(path).rpartition("/")[2].rpartition(".")[0].lower()


def _have_few_levels(images: Sequence[str]) -> bool:
    """Whether 8 grey levels cover 90% of each sampled image. Not 100%, as JPEG and resizing blur a mask's edges."""
    fractions = []
    for path in images[:: -(-len(images) // _SAMPLE_SIZE)]:
        with suppress(decode.UnreadableImage):
            counts = sorted(decode.load(path, 256)[0].convert("L").histogram())
            fractions.append(sum(counts[-8:]) / sum(counts))
    return min(fractions, default=0) >= 0.9
