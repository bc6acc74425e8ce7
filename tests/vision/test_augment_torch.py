import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.vision.batches import augmented, on_host
from treadle.vision.data.loading.augment import Augmentation

ALPHAS = st.sampled_from([0, 0.2, 1])


@given(
    augmentation=st.builds(
        Augmentation, st.booleans(), st.integers(0, 3), st.sampled_from([1, 0.5]), mixup=ALPHAS, cutmix=ALPHAS
    ),
    micro=st.sampled_from([1, 3, 15]),
    channels=st.sampled_from([1, 3]),
    seed=st.integers(0, 99),
)
def test_augmentation_on_a_device_equals_numpy_augmentation(augmentation, micro, channels, seed):
    options = {"micro": micro, "channels": channels, "seed": seed}
    batches = augmented(augmentation, torch.device("cpu"), **options)
    assert {pixels.dtype for pixels, _ in batches} == {torch.uint8}
    np.testing.assert_equal(on_host(batches), augmented(augmentation, **options))


def test_augmentation_never_reads_a_tensor_back_from_the_device():
    # A tensor on the meta device has no values, so reading one fails.
    for pixels, _ in augmented(Augmentation(True, 2, mixup=1, cutmix=1), torch.device("meta")):
        assert (pixels.is_meta, pixels.shape) == (True, (3, 9, 7, 3))
