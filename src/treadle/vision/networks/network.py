"""What training, prediction and export need of a model, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from treadle.engine.draws import Draws, make_key
from treadle.engine.frame import Frame, Tensors
from treadle.engine.program import Program, restarting
from treadle.vision.networks.card import Card

if TYPE_CHECKING:
    from onnx import ModelProto


class Network(ABC):
    """Its program maps pixels from 0 to 255, of shape [N, height, width, channels], to logits."""

    suffix: str
    """Of the file that it is saved as."""

    def __init__(self, card: Card, program: Program, head: Sequence[Tensor], notes: Sequence[str] = ()) -> None:
        self.card = card
        self.program = program
        self.head = list(head)
        self.notes = notes
        """What the user should know about how the model was understood."""
        self._key = make_key(0)

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write the model in float32, with its card, atomically."""

    @abstractmethod
    def to_onnx(self) -> "ModelProto":
        """Return a graph from `images` to `probabilities`, for any batch size. The weights must be float32."""

    def tensors(self) -> Tensors:
        return self.program.weights() | self.program.state()

    def logits(self, pixels: Tensor) -> Tensor:
        """Run in inference mode, outside the engine's loop."""
        return restarting(self._infer, pixels)

    def _infer(self, pixels: Tensor) -> Tensor:
        program, draws = self.program, Draws(self._key.to(pixels.device))
        frame = Frame(program.weights(), program.state(), program.tallies(), False, draws)
        output = pixels
        with program.bind(frame):
            for stage in program.cut(()):
                output = stage(output, frame)
        return output


def probe(shape: Sequence[int], count: int = 2) -> Tensor:
    """Return images of noise, without touching the global generator."""
    return torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(0)).float()


def are_probabilities(output: Tensor) -> bool:
    return output.ndim == 2 and bool((output >= 0).all() and ((output.float().sum(1) - 1).abs() < 1e-2).all())
