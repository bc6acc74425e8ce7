"""Adapts torch modules, which take normalised NCHW images.

Hooks are used in place of a wrapper module, so parameter names stay the same in splits and in model.safetensors.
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
from treadle.engine.core import Tensors, constant
from treadle.engine.nn import program_for
from treadle.errors import InputError
from treadle.vision.data.splits.lineage import CARD_KEY
from treadle.vision.networks import onnx_export
from treadle.vision.networks.model_card import ModelCard, standardise_epsilon
from treadle.vision.networks.network import LinearHead, Network, frozen_layers, noise_images

if TYPE_CHECKING:
    from onnx import ModelProto


class TorchNetwork(Network):
    """Wraps a module that maps pixels to logits.

    Args:
        head: The name of the module's last layer with weights.
        ends_at_head: Whether that layer's output is the logits.
    """

    suffix = ".safetensors"

    def __init__(
        self,
        module: nn.Module,
        card: ModelCard,
        head: str,
        notes: Sequence[str] = (),
        *,
        pretrained: bool,
        ends_at_head: bool = True,
    ) -> None:
        self.module = module
        self._head = module.get_submodule(head)
        self._is_linear = ends_at_head and isinstance(self._head, nn.Linear) and self._head.bias is not None
        super().__init__(card, program_for(module, None), list(self._head.parameters()), notes, pretrained=pretrained)

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(layer, _BatchNorm) for layer in self.module.modules())

    def linear_head(self) -> LinearHead | None:
        return LinearHead(*self.head) if self._is_linear else None

    def features(self, pixels: Tensor) -> Tensor:
        head_inputs: list[Tensor] = []
        with self._head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            self.logits(pixels)
        return head_inputs[-1][: len(pixels)].flatten(1)

    def accepts(self, card: ModelCard) -> bool:
        try:
            try_forward(self.module, noise_images(card.shape).to(self.head[0].device), card)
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
            backbone = [layer for layer in weighted_layers(self.module).values() if layer is not self._head]
            for layer in frozen_layers(backbone, depth):
                layer.training = False
                for weight in layer.parameters(recurse=False):
                    weight.requires_grad_(False)
        self.module.training = True  # If the root were in eval mode, the engine would call train() on every layer.

    def save(self, path: Path) -> None:
        tensors = {
            name: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True).contiguous()
            for name, tensor in self._tensors_to_save().items()
        }
        files.write_bytes(path, safetensors.torch.save(tensors, {CARD_KEY: self.card.to_json()}))

    def to_onnx(self) -> "ModelProto":
        return onnx_export.to_onnx(self.module, self.card)

    def _tensors_to_save(self) -> Tensors:
        return self.module.state_dict()


def add_pixel_hook(module: nn.Module, card: ModelCard, *, contiguous: bool = False) -> RemovableHandle:
    """Add a pre-hook that turns NHWC pixels into normalised NCHW. It skips 3-D inputs, which are cached ViT tokens."""

    def prepare(hooked: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
        if inputs[0].ndim == 3:
            return inputs[0]
        images = normalise(card, hooked, inputs[0])
        return images.contiguous() if contiguous else images

    return module.register_forward_pre_hook(prepare)


def normalise(card: ModelCard, module: nn.Module, images: Tensor) -> Tensor:
    x = images.to(next(module.parameters()).dtype)
    if card.standardise_images:
        x = F.layer_norm(x / 255, x.shape[1:], eps=standardise_epsilon(math.prod(x.shape[1:])))
    else:
        x = x * constant(card.scale, x) + constant(card.offset, x)
    return x.permute(0, 3, 1, 2)


def weighted_layers(module: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in module.named_modules() if list(layer.parameters(recurse=False))}


def try_forward(module: nn.Module, inputs: Tensor, card: ModelCard) -> Any:
    """Run the module in eval mode, and report a failure as an `InputError`."""
    try:
        with eval_no_grad(module):
            return module(inputs)
    except (RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
        shape = "x".join(map(str, card.shape))
        raise InputError(f"{card.model_name} fails on images of {shape}; try --image-size: {error}") from error


@contextmanager
def eval_no_grad(module: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
