"""Tells segmentation masks from the images that they annotate, as in `CLASS/masks/x.png` and `CLASS/x_mask.png`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from treadle.errors import InputError
from treadle.vision.data.loading import decode

_WORDS = ("mask", "segmentation", "seg", "gt", "groundtruth", "ground_truth", "ground truth", "label", "annotation")
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})s?(?![a-z])")
_AFFIX = re.compile(rf"[-_. ]*{_WORD.pattern}([-_. ]*\d+$)?")
_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_SAMPLE = 3


def among(images: Sequence[str], folder: Path) -> set[str]:
    """Return the masks among the images of one class.

    A name alone does not decide: `alice_mask.jpg` beside `alice.jpg` may be a photograph of her in a mask.
    """
    start = len(str(folder)) + 1
    text = "\n".join([path[start:] for path in images]).lower()
    if not any(word in text for word in _WORDS):
        return set()
    groups: dict[str, list[str]] = {}
    for path in images:
        groups.setdefault(match[0] if (match := _WORD.search(path[start:].lower())) else "", []).append(path)
    if not (plain := groups.pop("", None)):
        return set()
    return {path for group in groups.values() if _annotate(group, plain) for path in group}


def refuse_class(classes: Mapping[Path, Sequence[str]]) -> None:
    """Stop at a class folder that holds the masks of the other classes' images."""
    for folder, images in classes.items():
        if _WORD.fullmatch(folder.name.lower()):
            others = [path for other, paths in classes.items() if other != folder for path in paths]
            if others and _are_paired(images, others) and _annotate(images, others):
                raise InputError(
                    f"{folder} holds segmentation masks of the other images, not a class; move it out of the dataset"
                )


def _annotate(named: Sequence[str], plain: Sequence[str]) -> bool:
    paired = _are_paired(named, plain)
    own, other = PurePath(named[0]).parent, PurePath(plain[0]).parent
    if paired and own != other and own.parent == other.parent and other.name.lower() in _IMAGE_FOLDERS:
        return True
    # Masks that are named unlike their images are still about as many.
    return _are_flat(named) and (paired or (2 * len(named) >= len(plain) and not _are_flat(plain)))


def _are_paired(named: Sequence[str], plain: Sequence[str]) -> bool:
    stems = set(map(_stem, plain))
    paired = (stem in stems or _AFFIX.sub("", stem).strip("-_. ") in stems for stem in map(_stem, named))
    return 2 * sum(paired) > len(named)


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0].lower()


def _are_flat(images: Sequence[str]) -> bool:
    """Whether a few grey levels cover most of each sampled image. JPEG and resizing blur a mask's edges."""
    shares = []
    for path in images[:: -(-len(images) // _SAMPLE)]:
        with suppress(decode.UnreadableImage):
            counts = sorted(decode.load(path, 256)[0].convert("L").histogram())
            shares.append(sum(counts[-8:]) / sum(counts))
    return min(shares, default=0) >= 0.9
