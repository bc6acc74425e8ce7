"""A moving average of a model's weights and statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from treadle.engine.core import Program, Tensors


class Average:
    """After update t, the decay is at most t / (t + 9), so that the random first weights soon drop out."""

    def __init__(self, program: Program, decay: float) -> None:
        self._program, self._decay = program, decay
        self.tensors: Tensors = {}

    @torch.no_grad()
    def update(self, updates: int) -> None:
        gain = 1 - min(self._decay, updates / (updates + 9))
        for name, tensor in self._own().items():
            wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=name not in self.tensors)
            self.tensors[name] = self.tensors.get(name, wide).to(wide.device).lerp_(wide, gain)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the average for a while."""
        before = {name: tensor.detach().clone() for name, tensor in self._own().items() if name in self.tensors}
        self._store(self.tensors)
        try:
            yield
        finally:
            self._store(before)

    def _own(self) -> Tensors:
        every = self._program.weights() | self._program.state() if self._decay else {}
        return {name: tensor for name, tensor in every.items() if tensor.is_floating_point()}

    @torch.no_grad()
    def _store(self, tensors: Tensors) -> None:
        own = self._own()
        for name, tensor in tensors.items():
            own[name].copy_(tensor)
