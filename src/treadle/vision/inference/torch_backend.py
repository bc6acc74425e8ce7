"""Runs any float model file in float32, with torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile import FrozenFunction
from treadle.engine.core import backend_flags
from treadle.vision.inference.backend import Results, Runner
from treadle.vision.networks import heat_maps, loading

_Function = Callable[[Tensor], Tensor]
_OnPixels = Callable[[NDArray[Any]], NDArray[np.float32]]


class TorchBackend:
    def __init__(self, path: Path, *, trust: bool) -> None:
        self.network = loading.load(path, trust=trust)
        self.card = self.network.card
        self._place(hardware.default_device())

    def runner(self, batches: int = 1) -> Runner:
        network, task, count = self.network, self.network.task, len(self.card.class_names)
        gaussian = self.card.familiarity.gaussian() if self.card.familiarity else None
        compute = self._on_pixels(network.logits_and_features if gaussian else network.logits, batches)

        def run(pixels: NDArray[Any]) -> Results:
            logits, features = np.split(compute(pixels), [count], 1)
            return Results(logits, task.activation(logits), gaussian.squared_distances(features) if gaussian else None)

        return run

    def embedder(self, batches: int = 1) -> _OnPixels:
        return self._on_pixels(self.network.features, batches)

    def heat_maps(self, pixels: NDArray[np.uint8], outputs: Sequence[int] | None = None) -> NDArray[np.float32] | None:
        return heat_maps.compute(self.network, pixels, outputs)

    @contextmanager
    def on_cpu(self) -> Iterator[None]:
        device = self._device
        try:
            self._place(torch.device("cpu"))
            yield
        finally:
            self._place(device)

    def _place(self, device: torch.device) -> None:
        self._device = device
        self.network.program.place(device, torch.float32)

    def _on_pixels(self, function: _Function, batches: int) -> _OnPixels:
        """Return `function` for arrays, as a graph with treadle's kernels if that many batches repay it."""
        traces = batches > 1 and self.network.is_traceable
        return partial(self._run, FrozenFunction(function, batches) if traces else function)

    def _run(self, function: _Function, pixels: NDArray[Any]) -> NDArray[np.float32]:
        with torch.no_grad(), backend_flags("32.32"):
            return function(torch.tensor(pixels, dtype=torch.float32, device=self._device)).float().cpu().numpy()
