import numpy as np
import pytest
import torch

from tests.cli.commands import BRIEF, metrics, train
from tests.vision.batches import augmented, on_host
from treadle.vision.data.loading.augment import Augmentation


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_gpu_augmentation_equals_numpy_and_never_synchronizes():
    augmentation = Augmentation(True, 2, 0.5, mixup=0.4, cutmix=1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = augmented(augmentation, torch.device("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(pixels.is_cuda for pixels, _ in batches)
    np.testing.assert_equal(on_host(batches), augmented(augmentation))


@pytest.mark.gpu
def test_a_run_that_augments_on_the_gpu_has_the_same_losses(tmp_path):
    flags = [*BRIEF, "--flip", "--shift", 2, "--mixup", 0.4, "--cutmix", 1, "--precision", "32.32"]
    for where in ("false", "true"):
        assert train(*flags, "--augment-on-device", where, "--run-dir", tmp_path / where) == 0
    host, device = ([record["loss"] for record in metrics(tmp_path / where)] for where in ("false", "true"))
    assert device == pytest.approx(host, rel=1e-3)
