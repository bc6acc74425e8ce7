"""The seed and the step counters, from which every RNG key is derived."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.engine.core.rng import make_key
from treadle.engine.core.tensors import upload


@dataclass
class TrainState:
    """What a resume needs besides the weights and optimizer state. Checkpoints store the field names, so keep them."""

    seed: int
    updates: int = 0
    skipped: int = 0
    micro_steps: int = 0
    epochs: int = 0
    """Passes over the data, for a scheduler that counts them."""
    updates_to_repay: int | None = None
    """The estimated number of updates after which compiling with Inductor breaks even."""
    auto_compiled: bool = False
    updates_to_repay_tracing: int | None = None
    """The same for tracing without Inductor."""
    auto_traced: bool = False

    def key(self, device: torch.device, *coordinates: object) -> Tensor:
        key = make_key(self.seed, *coordinates)
        return key if key.device == device else upload(key, device)
