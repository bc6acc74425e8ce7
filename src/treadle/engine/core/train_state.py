"""Where training stands, and the random keys that follow from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.engine.core.rng import make_key


@dataclass
class TrainState:
    """With the tensors, this is all that a resumed run needs."""

    seed: int
    updates: int = 0
    skipped: int = 0
    micro_steps: int = 0
    updates_to_repay: int | None = None
    auto_compiled: bool = False

    def key(self, device: torch.device, *place: object) -> Tensor:
        key = make_key(self.seed, *place)
        return key if key.device == device else key.to(device, non_blocking=True)
