"""An exponential moving average of a model's weights and buffers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from treadle.engine.core import Tensors


class WeightEMA:
    """An EMA of the weights. Its decay at update t is capped at t / (t + 9), so the initial weights fade quickly.

    `model` returns the live tensors to average. With a decay of 0, every method does nothing.
    """

    def __init__(self, model: Callable[[], Tensors], decay: float) -> None:
        self._model, self._decay = model, decay
        self.tensors: Tensors = {}

    @torch.no_grad()
    def update(self, updates: int) -> None:
        weight = 1 - min(self._decay, updates / (updates + 9))
        for name, tensor in self._live_tensors().items():
            upcast = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=name not in self.tensors)
            self.tensors[name] = self.tensors.get(name, upcast).to(upcast.device).lerp_(upcast, weight)

    def apply(self) -> None:
        self._assign(self.tensors)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the averaged tensors into the model for the duration of the block."""
        before = {name: x.detach().clone() for name, x in self._live_tensors().items() if name in self.tensors}
        self.apply()
        try:
            yield
        finally:
            self._assign(before)

    @torch.no_grad()
    def _assign(self, values: Tensors) -> None:
        for name, tensor in self._live_tensors().items():
            if name in values:
                tensor.copy_(values[name])

    def _live_tensors(self) -> Tensors:
        tensors = self._model() if self._decay else {}
        return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
