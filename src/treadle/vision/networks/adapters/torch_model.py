"""Torch modules, which take normalised images with the channels first.

Hooks adapt a module to pixels and logits, so its names stay its own, in splits and in model.safetensors.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

from treadle import files
from treadle.engine.core import Tensors
from treadle.engine.nn import program_for
from treadle.errors import InputError
from treadle.vision.data.splits.lineage import CARD_KEY
from treadle.vision.networks import onnx_export
from treadle.vision.networks.card import Card, least_variance
from treadle.vision.networks.network import Linear, Network, frozen_part, probe

if TYPE_CHECKING:
    from onnx import ModelProto


class TorchNetwork(Network):
    """Its module maps pixels to logits.

    Args:
        head: The name of its last layer with weights.
        linear: Whether the logits are that layer's output.
    """

    suffix = ".safetensors"

    def __init__(
        self,
        module: nn.Module,
        card: Card,
        head: str,
        notes: Sequence[str] = (),
        *,
        pretrained: bool,
        linear: bool = True,
    ) -> None:
        self.module = module
        self._head = module.get_submodule(head)
        self._is_linear = linear and isinstance(self._head, nn.Linear) and self._head.bias is not None
        super().__init__(card, program_for(module, None), list(self._head.parameters()), notes, pretrained=pretrained)

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(layer, _BatchNorm) for layer in self.module.modules())

    def linear(self) -> Linear | None:
        return Linear(*self.head) if self._is_linear else None

    def features(self, pixels: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with self._head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.logits(pixels)
        return seen[-1][: len(pixels)].flatten(1)

    def takes(self, card: Card) -> bool:
        try:
            trial(self.module, probe(card.shape).to(self.head[0].device), card)
        except InputError:
            return False
        return True

    def freeze(self, depth: float) -> None:
        if depth == 1:
            return
        if depth == 0:
            self.module.requires_grad_(False).eval()
            self._head.requires_grad_(True).train()
        else:
            if not self.module.training:
                self.module.train()
            for layer in frozen_part([x for x in weighted_layers(self.module).values() if x is not self._head], depth):
                layer.training = False
                for weight in layer.parameters(recurse=False):
                    weight.requires_grad_(False)
        self.module.training = True  # Or the engine would put all of it back into training mode.

    def save(self, path: Path) -> None:
        tensors = {
            name: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True).contiguous()
            for name, tensor in self._stored().items()
        }
        with files.replacing(path) as scratch:
            scratch.write_bytes(safetensors.torch.save(tensors, {CARD_KEY: self.card.to_json()}))

    def to_onnx(self) -> "ModelProto":
        return onnx_export.to_onnx(self.module, self.card)

    def _stored(self) -> Tensors:
        return self.module.state_dict()


def take_pixels(module: nn.Module, card: Card, *, contiguous: bool = False) -> RemovableHandle:
    """Have the module normalise its input. One of three axes is not pixels but a transformer's tokens."""

    def prepare(own: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
        if inputs[0].ndim == 3:
            return inputs[0]
        images = normalised(card, own, inputs[0])
        return images.contiguous() if contiguous else images

    return module.register_forward_pre_hook(prepare)


def normalised(card: Card, module: nn.Module, images: Tensor) -> Tensor:
    x = images.to(next(module.parameters()).dtype)
    if card.standardise_images:
        x = F.layer_norm(x / 255, x.shape[1:], eps=least_variance(math.prod(x.shape[1:])))
    else:
        x = x * x.new_tensor(card.scale) + x.new_tensor(card.offset)
    return x.permute(0, 3, 1, 2)


def weighted_layers(module: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in module.named_modules() if list(layer.parameters(recurse=False))}


def trial(module: nn.Module, inputs: Tensor, card: Card) -> Any:
    try:
        with inferring(module):
            return module(inputs)
    except (RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
        shape = "x".join(map(str, card.shape))
        raise InputError(f"{card.model_name} fails on images of {shape}; try --image-size: {error}") from error


@contextmanager
def inferring(module: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
