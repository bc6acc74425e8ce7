"""The baseline's input pipeline: Pillow in a DataLoader, with the augmentation of torchvision's transforms.

Pixels stay uint8 and channels-last, so the baseline does not pay for `ToTensor`'s conversion to float.
"""

import math
import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.turns import Train

Transform = Callable[[Image.Image], Image.Image]
WORKERS = sorted({0, 1, 2, (os.cpu_count() or 1) // 2, os.cpu_count() or 1})
"""The default values of `num_workers` to try."""


class ImageFolder(Dataset):
    def __init__(self, paths: list[str], labels: list[int], mode: str, transform: Transform) -> None:
        self._paths, self._labels, self._mode, self._transform = paths, labels, mode, transform

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self._paths[index]) as stored:
            image = self._transform(stored if stored.mode == self._mode else stored.convert(self._mode))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.atleast_3d(np.array(image))), self._labels[index]


def list_images(folder: Path) -> tuple[list[str], list[int]]:
    """Return the JPEG and PNG files under a folder, labelled by the names of the folders that they are in."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    classes = sorted({path.parent.name for path in paths})
    return list(map(str, paths)), [classes.index(path.parent.name) for path in paths]


def resized_crop(image: Image.Image, side: int, least_area: float) -> Image.Image:
    for _ in range(10):
        area = image.width * image.height * random.uniform(least_area, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= image.width and 0 < height <= image.height:
            left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
            image = image.crop((left, top, left + width, top + height))
            break
    return image.resize((side, side), Image.Resampling.BILINEAR)


def shifted(image: Image.Image, max_shift: int) -> Image.Image:
    """Shift at random. A crop that extends past the edges is equivalent to padding and then cropping."""
    left, top = random.randint(-max_shift, max_shift), random.randint(-max_shift, max_shift)
    return image.crop((left, top, left + image.width, top + image.height))


def with_fastest_loader(
    consume: Callable[[Iterable[list[torch.Tensor]]], object],
    folder: ImageFolder,
    batch: int,
    counts: Sequence[int],
    trial_updates: int,
) -> Train:
    """Time a DataLoader with each of the worker `counts`, and feed `consume` from the fastest."""
    candidates = {count: _with_loader(consume, folder, batch, count) for count in counts}
    seconds = dict.fromkeys(counts, math.inf)
    for train in candidates.values():
        train(3)
    for count in [*counts] * 3:
        start = time.perf_counter()
        candidates[count](trial_updates)
        seconds[count] = min(seconds[count], time.perf_counter() - start)
    rates = ", ".join(f"{count}: {batch * trial_updates / taken:,.0f}" for count, taken in seconds.items())
    best = min(seconds, key=seconds.get)
    print(f"  samples/s by worker count: {rates}; using {best}", file=sys.stderr)
    return candidates[best]


def _with_loader(
    consume: Callable[[Iterable[list[torch.Tensor]]], object], folder: ImageFolder, batch: int, workers: int
) -> Train:
    """Each call is one pass of the loader. Workers prefetch nothing past its end, so they are idle between rounds."""
    order: list[int] = []
    loader = DataLoader(
        folder,
        batch,
        sampler=order,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=torch.cuda.is_available(),
        multiprocessing_context="fork" if workers else None,
    )

    def train(updates: int) -> None:
        order[:] = np.resize(np.random.default_rng().permutation(len(folder)), updates * batch).tolist()
        consume(loader)

    return train
