"""One stream of training batches, augmented by NumPy or on a device."""

import numpy as np

from treadle import Plan
from treadle.vision.data.dataset import Images
from treadle.vision.data.loading.augment_torch import OnDevice
from treadle.vision.data.loading.decode import View
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.data.loading.loader import TrainingBatches, training_reader


def augmented(augmentation, device=None, *, micro=3, channels=3, seed=0):
    """Updates have 15 images, so partners lie in other micro-batches, and the last image has none."""
    images = Images(np.random.default_rng(seed).integers(0, 256, (20, 9, 7, channels), np.uint8), np.arange(20))
    with Decoders(1) as pool:
        reader = training_reader(images, View((9, 7, channels)), augmentation, pool)
        plan, on_device = Plan(micro, accumulation=15 // micro), device and OnDevice(device)
        return list(TrainingBatches(reader, augmentation, plan, range(2), seed, True, on_device))


def on_host(batches):
    return [(pixels.cpu().numpy(), target) for pixels, target in batches]
