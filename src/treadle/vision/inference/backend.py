"""`Backend`: a loaded model that maps batches of pixels to results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.vision.networks.model_card import ModelCard
from treadle.vision.scoring.scores import Floats


class Results(NamedTuple):
    """Arrays with a row for each image."""

    outputs: Floats
    """What `Scores` takes: logits, or standardised targets."""
    activated: Floats
    """What `predict` shows: probabilities, or values in the user's units."""
    unfamiliarity: Floats | None = None
    """Above 1 for an image that is unlike the training images. None if the model has no such score."""


Runner = Callable[[NDArray[Any]], Results]
"""Takes NHWC pixels from 0 to 255."""


class Backend(Protocol):
    @property
    def card(self) -> ModelCard: ...

    def runner(self, batches: int = 1) -> Runner:
        """Return a function for about that many batches. Many batches repay tracing the model."""

    def heat_maps(self, pixels: NDArray[np.uint8], outputs: Sequence[int] | None = None) -> NDArray[np.float32] | None:
        """Return a coarse map for each image, or None if there are no gradients to make them from."""
