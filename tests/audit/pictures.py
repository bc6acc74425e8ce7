"""Smooth random pictures, which resizing and recompression keep recognisable, as they do photographs."""

import numpy as np
from PIL import Image

CLASSES = ("blue", "green", "red")


def write_pictures(root, count=12, classes=CLASSES, seed=0):
    """The class's position gives the tint."""
    for number, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        generator = np.random.default_rng([seed, number])
        for index in range(count):
            pixels = generator.integers(0, 110, (7, 7, 3)) + 140 * (np.arange(3) == 2 - number)
            image = Image.fromarray(pixels.astype(np.uint8)).resize((96, 80), Image.Resampling.BICUBIC)
            image.save(root / name / f"{index:03}.png", compress_level=0)
    return root


def write_copy(source, target, scale=0.6, quality=60):
    with Image.open(source) as image:
        image.resize((round(image.width * scale), round(image.height * scale))).save(target, quality=quality)
