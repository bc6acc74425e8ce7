"""`Objective`: the loss and the metrics of a pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core.frame import Frame
from treadle.engine.core.program import Guarded
from treadle.engine.core.tensors import MicroBatch, Tensors

Score = Callable[[Any, Any], Tensor]
"""A loss or metric: takes (output, target), and returns the mean over the samples or a value for each."""


class Objective(ABC):
    names: Collection[str]
    """The names of the scalars that `score` returns. One of them is "loss"."""

    @abstractmethod
    def score(self, batch: MicroBatch, output: Any, frame: Frame) -> Tensors:
        """Return the loss and the metrics of one replica's output. The loss includes `frame.penalties`."""

    @abstractmethod
    def guarded(self) -> list[Guarded]:
        """Return the objects whose Python values `score` reads."""


class FunctionObjective(Objective):
    def __init__(self, scores: Mapping[str, Score], dtype: torch.dtype) -> None:
        self.names = list(scores)
        self._scores = dict(scores)
        self._dtype = dtype

    def score(self, batch: MicroBatch, output: Any, frame: Frame) -> Tensors:
        means = {name: score(output, batch.target).to(self._dtype).mean() for name, score in self._scores.items()}
        return means | {"loss": sum(frame.penalties, means["loss"])}

    def guarded(self) -> list[Guarded]:
        return [Guarded("", self._scores)]
