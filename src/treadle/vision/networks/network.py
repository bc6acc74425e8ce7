"""`Network`, the interface that training, prediction and export use for every kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from treadle.engine.compile import FrozenFunction, is_stock
from treadle.engine.core import Frame, KeyedRNG, Program, Tensors, make_key, upload, with_retries
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.scoring.task import Task

if TYPE_CHECKING:
    from onnx import ModelProto

_Layer = TypeVar("_Layer")


class LinearHead(NamedTuple):
    weight: Tensor  # [outputs, features]
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "LinearHead":
        return cls(weight.detach(), weight.new_zeros(len(weight)) if bias is None else bias.detach())

    def __call__(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight.T)

    @torch.no_grad()
    def assign(self, other: "LinearHead") -> None:
        self.weight.copy_(other.weight)
        self.bias.copy_(other.bias)

    def to_two_logits(self) -> "LinearHead":
        """Convert a one-logit sigmoid head to the equivalent two-logit softmax head."""
        return LinearHead(*(torch.cat([torch.zeros_like(part), part]) for part in self))

    def for_classes(self, old_names: Sequence[str], names: Sequence[str]) -> "LinearHead | None":
        """Reorder the rows for the classes `names`. A new class gets the mean row. Return None if all are new."""
        indices = {name: index for index, name in enumerate(old_names)}
        if indices.keys().isdisjoint(names):
            return None
        rows = [indices.get(name, len(old_names)) for name in names]
        return LinearHead(*(torch.cat([part, part.mean(0, keepdim=True)])[rows] for part in self))


class Network(ABC):
    """A model with its model card. `program` maps NHWC pixels from 0 to 255 to logits, or to standardised targets."""

    suffix: str
    """The suffix of the file that `save` writes."""

    stride = 16
    """The input's height and width should be multiples of this."""

    def __init__(
        self, card: ModelCard, program: Program, head: Sequence[Tensor], notes: Sequence[str] = (), *, pretrained: bool
    ) -> None:
        self.card = card
        self.pretrained = pretrained
        self.has_trained_head = False
        """Whether the model comes from an earlier run that shares some classes with this one."""
        self.program = program
        self.head = list(head)
        self.notes = notes
        """Lines for the user about how the model was adapted."""
        self.frozen_functions: dict[object, FrozenFunction] = {}
        """The traced forms of this network's methods, which all of a run's feature extractors share."""
        self._key = make_key(0)

    @property
    def task(self) -> Task:
        return self.card.make_task()

    @property
    @abstractmethod
    def has_batch_norm(self) -> bool: ...

    @property
    def is_traceable(self) -> bool:
        """Whether inference runs only library code, so that one trace of it stays right."""
        return is_stock(self.program.guarded())

    @abstractmethod
    def features(self, pixels: Tensor) -> Tensor:
        """Return what the head receives, in inference mode."""

    @property
    def has_features(self) -> bool:
        """Whether the head is linear, so that `logits_and_features` works."""
        return self.linear_head() is not None

    def logits_and_features(self, pixels: Tensor) -> Tensor:
        """Return both from one pass, side by side."""
        features, head = self.features(pixels), self.linear_head()
        assert head
        return torch.cat([head(features.to(head.weight.dtype)), features], 1)

    @property
    def feature_widths(self) -> list[int]:
        """The numbers of leading features that a linear probe may use. It tries `features[:, :width]` for each."""
        linear = self.linear_head()
        return [linear.weight.shape[1]] if linear else []

    def linear_head(self) -> LinearHead | None:
        """Return the head's live tensors (not copies), or None if the head is not a plain linear layer."""
        return None

    def set_linear_head(self, head: LinearHead) -> None:
        current = self.linear_head()
        assert current
        current.assign(head)

    def accepts(self, card: ModelCard) -> bool:
        """Whether the model runs on the input shape of `card`."""
        return card.shape == self.card.shape

    @abstractmethod
    def freeze(self, depth: float) -> None:
        """Freeze all but the head and the last `depth` (a fraction) of the other layers."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write the model in float32, with its model card, atomically."""

    @abstractmethod
    def to_onnx(self) -> "ModelProto":
        """Return a graph from `images` to the task's activation, for any batch size. The weights must be float32."""

    def save_with(self, lineage: Lineage, path: Path) -> None:
        self.card = self.card.model_copy(update={"lineage": lineage.to_dict()})
        self.save(path)

    def tensors(self) -> Tensors:
        return self.program.weights() | self.program.state()

    def snapshot(self) -> Tensors:
        """Return a CPU copy of the trainable weights and the buffers."""
        changing = {name: weight for name, weight in self.program.weights().items() if weight.requires_grad}
        changing |= self.program.state()
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in changing.items()}

    @torch.no_grad()
    def restore(self, snapshot: Tensors) -> None:
        current = self.tensors()
        for name, tensor in snapshot.items():
            current[name].copy_(tensor)

    def logits(self, pixels: Tensor) -> Tensor:
        """Return the logits in inference mode, without going through a `Trainer`."""
        return with_retries(self._infer, self.program, pixels)

    def _infer(self, program: Program, pixels: Tensor) -> Tensor:
        rng = KeyedRNG(upload(self._key, pixels.device))
        frame = Frame(program.weights(), program.state(), program.metric_state(), False, rng)
        output = pixels
        with program.bind(frame):
            for stage in program.make_stages(()):
                output = stage(output, frame)
        return output


def frozen_layers(layers: Sequence[_Layer], depth: float) -> Sequence[_Layer]:
    return layers[: round(len(layers) * (1 - depth))]


def describe_head(old_names: Sequence[str], card: ModelCard) -> str:
    if not (known := len(set(old_names) & set(card.class_names))):
        return f"new head for {card.outputs_text}"
    return "keeping the existing head" + f" for {known:,} of the {card.outputs_text}" * (known < len(card.class_names))


def noise_images(shape: Sequence[int], count: int = 2) -> Tensor:
    """Return a fixed batch of noise images, without using the global generator."""
    return torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(0)).float()


def is_softmax(output: Tensor) -> bool:
    return (
        output.ndim == 2
        and output.shape[1] > 1
        and bool((output >= 0).all() and ((output.float().sum(1) - 1).abs() < 1e-2).all())
    )
