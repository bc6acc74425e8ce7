"""What training, prediction and export need of a model, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from treadle.engine.core import Frame, KeyedRNG, Program, Tensors, make_key, with_retries
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.networks.card import Card
from treadle.vision.scoring.task import TASKS

if TYPE_CHECKING:
    from onnx import ModelProto


_Layer = TypeVar("_Layer")


class Linear(NamedTuple):
    """A linear head."""

    weight: Tensor
    """[outputs, features]"""
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "Linear":
        return cls(weight.detach(), weight.new_zeros(len(weight)) if bias is None else bias.detach())

    def __call__(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight.T)

    @torch.no_grad()
    def assign(self, other: "Linear") -> None:
        self.weight.copy_(other.weight)
        self.bias.copy_(other.bias)

    def for_two_classes(self) -> "Linear":
        """Return the head whose softmax is the sigmoid of this one's single output."""
        return Linear(*(torch.cat([torch.zeros_like(part), part]) for part in self))

    def carried_over(self, earlier: Sequence[str], names: Sequence[str]) -> "Linear | None":
        """Return this head's rows for other classes, if any is known. A new class gets the mean of the rows."""
        places = {name: place for place, name in enumerate(earlier)}
        if places.keys().isdisjoint(names):
            return None
        rows = [places.get(name, len(earlier)) for name in names]
        return Linear(*(torch.cat([part, part.mean(0, keepdim=True)])[rows] for part in self))


class Network(ABC):
    """Its program maps pixels from 0 to 255, of shape [N, height, width, channels], to logits."""

    suffix: str
    """Of the file that it is saved as."""

    stride = 16
    """The sides of an input are best a multiple of this."""

    def __init__(
        self, card: Card, program: Program, head: Sequence[Tensor], notes: Sequence[str] = (), *, pretrained: bool
    ) -> None:
        self.card = card
        self.task = TASKS[card.task](card.class_names)
        self.pretrained = pretrained
        self.continued = False
        """Whether it is an earlier run's model, whose head knows some of the classes."""
        self.program = program
        self.head = list(head)
        self.notes = notes
        """What the user should know about how the model was understood."""
        self._key = make_key(0)

    @property
    @abstractmethod
    def has_batch_norm(self) -> bool: ...

    @abstractmethod
    def features(self, pixels: Tensor) -> Tensor:
        """Return what the head receives, in inference mode."""

    @property
    def feature_widths(self) -> list[int]:
        """The lengths of the leading parts of the features that a linear probe may choose among."""
        linear = self.linear()
        return [linear.weight.shape[1]] if linear else []

    def linear(self) -> Linear | None:
        """Return the head's own tensors, if it is a linear layer that can be fitted alone."""
        return None

    def set_linear(self, head: Linear) -> None:
        own = self.linear()
        assert own
        own.assign(head)

    def takes(self, card: Card) -> bool:
        """Whether the model can be given this card, which differs from its own in how images are resized."""
        return card.shape == self.card.shape

    @abstractmethod
    def freeze(self, depth: float) -> None:
        """Leave the head and this share of the other layers to train, counted from the last."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write the model in float32, with its card, atomically."""

    @abstractmethod
    def to_onnx(self) -> "ModelProto":
        """Return a graph from `images` to `probabilities`, for any batch size. The weights must be float32."""

    def save_with(self, lineage: Lineage, path: Path) -> None:
        self.card = self.card.model_copy(update={"lineage": lineage.encoded()})
        self.save(path)

    def tensors(self) -> Tensors:
        return self.program.weights() | self.program.state()

    def snapshot(self) -> Tensors:
        """Return a copy of all that training changes."""
        changing = {name: weight for name, weight in self.program.weights().items() if weight.requires_grad}
        return {
            name: tensor.detach().to("cpu", copy=True) for name, tensor in (changing | self.program.state()).items()
        }

    @torch.no_grad()
    def restore(self, snapshot: Tensors) -> None:
        own = self.tensors()
        for name, tensor in snapshot.items():
            own[name].copy_(tensor)

    def logits(self, pixels: Tensor) -> Tensor:
        """Run in inference mode, outside the engine's loop."""
        return with_retries(self._infer, self.program, pixels)

    def _infer(self, program: Program, pixels: Tensor) -> Tensor:
        draws = KeyedRNG(self._key.to(pixels.device))
        frame = Frame(program.weights(), program.state(), program.metric_state(), False, draws)
        output = pixels
        with program.bind(frame):
            for stage in program.make_stages(()):
                output = stage(output, frame)
        return output


def frozen_part(layers: Sequence[_Layer], depth: float) -> Sequence[_Layer]:
    return layers[: round(len(layers) * (1 - depth))]


def head_note(earlier: Sequence[str], names: Sequence[str]) -> str:
    if not (known := len(set(earlier) & set(names))):
        return f"it has a new head for {len(names):,} classes"
    return "its head is kept" + f" for {known:,} of the {len(names):,} classes" * (known < len(names))


def probe(shape: Sequence[int], count: int = 2) -> Tensor:
    """Return images of noise, without touching the global generator."""
    return torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(0)).float()


def are_probabilities(output: Tensor) -> bool:
    return output.ndim == 2 and bool((output >= 0).all() and ((output.float().sum(1) - 1).abs() < 1e-2).all())
