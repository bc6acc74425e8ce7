"""Finds the dataset that a recipe points to."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.errors import InputError
from treadle.vision.data import folders, idx
from treadle.vision.data.dataset import Dataset, Images
from treadle.vision.data.known import DATASETS, Shape


def find(path: Path, name: str | None) -> Dataset:
    """Recognise the format from what is in the folder. IDX files have no class names, so `name` lends them."""
    if not path.is_dir():
        raise InputError(f"{path} is a file; give the folder" if path.exists() else f"{path} does not exist")
    if idx.recognises(path):
        data = idx.load(path)
        if name is not None and len(DATASETS[name].class_names) == len(data.class_names):
            data = replace(data, class_names=DATASETS[name].class_names)
    else:
        data = folders.load(path)
    if len(data.class_names) < 2:
        raise InputError(f"{path} has only the class {data.class_names[0]!r}; give the folder that holds two or more")
    return data


def peek_shape(path: Path) -> Shape | None:
    """Return the input shape that the headers in a folder suggest, or None if there are none to read."""
    try:
        return idx.peek_shape(path) if idx.recognises(path) else folders.peek_shape(path)
    except (InputError, OSError):
        return None


def sample() -> Dataset:
    data = find(Path(__file__).parent / "sample", "fashion_mnist")
    return replace(data, description="the built-in sample of Zalando's Fashion-MNIST")


def synthetic(name: str) -> Dataset:
    """Return one image of noise, repeated to the size of a known dataset without taking the memory."""
    known = DATASETS[name]
    image = np.random.default_rng(0).normal(127, 60, known.shape).clip(0, 255).astype(np.uint8)
    pixels = np.broadcast_to(image, (known.training_images, *known.shape))
    images = Images(pixels, np.arange(known.training_images) % known.classes)
    names = known.class_names or tuple(map(str, range(known.classes)))
    # Validating on more copies of the image would show nothing new.
    validation = Images(pixels[: known.classes][:16], images.labels[: known.classes][:16])
    return Dataset(f"synthetic data shaped like {name}", names, known.shape, images, validation)
