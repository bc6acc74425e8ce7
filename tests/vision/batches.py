"""Builds the same training batches with NumPy augmentation or on a device, for comparing the two."""

import numpy as np

from treadle import Plan
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.augment_torch import DeviceAugmenter
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.loader import TrainingBatches, training_reader


def augmented(augmentation, device=None, *, micro=3, channels=3, seed=0):
    """An update has 15 images, so some mixup partners are in another micro-batch, and the last image has no partner."""
    images = ImageSet(np.random.default_rng(seed).integers(0, 256, (20, 9, 7, channels), np.uint8), np.arange(20))
    with DecodePool(1) as pool:
        reader = training_reader(images, Preprocessing((9, 7, channels)), augmentation, pool)
        plan, on_device = Plan(micro, accumulation=15 // micro), device and DeviceAugmenter(device)
        return list(TrainingBatches(reader, augmentation, plan, range(2), seed, True, on_device))


def on_host(batches):
    return [(pixels.cpu().numpy(), target) for pixels, target in batches]
