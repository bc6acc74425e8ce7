"""Builds the same training batches with NumPy augmentation or on a device, for comparing the two."""

import numpy as np

from treadle import Plan
from treadle.vision.data.dataset import Images
from treadle.vision.data.loading.augment_torch import OnDevice
from treadle.vision.data.loading.decode import View
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.data.loading.loader import TrainingBatches, training_reader


def augmented(augmentation, device=None, *, micro=3, channels=3, seed=0):
    """An update has 15 images, so some mixup partners are in another micro-batch, and the last image has no partner."""
    images = Images(np.random.default_rng(seed).integers(0, 256, (20, 9, 7, channels), np.uint8), np.arange(20))
    with Decoders(1) as pool:
        reader = training_reader(images, View((9, 7, channels)), augmentation, pool)
        plan, on_device = Plan(micro, accumulation=15 // micro), device and OnDevice(device)
        return list(TrainingBatches(reader, augmentation, plan, range(2), seed, True, on_device))


def on_host(batches):
    return [(pixels.cpu().numpy(), target) for pixels, target in batches]
