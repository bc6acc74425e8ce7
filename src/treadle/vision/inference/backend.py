"""`Backend`: a loaded model that maps batches of pixels to results."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from treadle.vision.networks.model_card import ModelCard
from treadle.vision.scoring.scores import Floats


class Results(NamedTuple):
    """Arrays with a row for each image."""

    outputs: Floats
    """What `Scores` takes: logits, or standardised targets."""
    activated: Floats
    """What `predict` shows: probabilities, or values in the user's units."""


Runner = Callable[[NDArray[Any]], Results]
"""Takes NHWC pixels from 0 to 255."""


class Backend(Protocol):
    @property
    def card(self) -> ModelCard: ...

    def runner(self, batches: int = 1) -> Runner:
        """Return a function for about that many batches. Many batches repay tracing the model."""
