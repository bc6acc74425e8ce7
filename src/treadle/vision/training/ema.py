"""An exponential moving average of a model's weights and buffers, for `--weight-averaging`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from treadle.engine.core import Tensors
from treadle.vision.networks.network import Network


class WeightEMA:
    """An EMA of the weights. Its decay at update t is capped at t / (t + 9), so the initial weights fade quickly."""

    def __init__(self, network: Network, decay: float) -> None:
        self._network, self._decay = network, decay
        self.tensors: Tensors = {}

    @torch.no_grad()
    def update(self, updates: int) -> None:
        weight = 1 - min(self._decay, updates / (updates + 9))
        for name, tensor in self._live_tensors().items():
            upcast = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=name not in self.tensors)
            self.tensors[name] = self.tensors.get(name, upcast).to(upcast.device).lerp_(upcast, weight)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the averaged tensors into the model for the duration of the block."""
        before = {name: x.detach().clone() for name, x in self._live_tensors().items() if name in self.tensors}
        self._network.restore(self.tensors)
        try:
            yield
        finally:
            self._network.restore(before)

    def _live_tensors(self) -> Tensors:
        tensors = self._network.tensors() if self._decay else {}
        return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
