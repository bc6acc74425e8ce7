"""treadle's own kind of model: a backbone from transformers or timm, and a linear head."""

from pathlib import Path

import torch
from torch import Tensor, nn

from treadle.engine.core import Tensors
from treadle.errors import InputError
from treadle.vision.job import Job
from treadle.vision.networks.adapters import torch_model
from treadle.vision.networks.card import Card
from treadle.vision.networks.input_format import Habits
from treadle.vision.networks.network import Linear, head_note, probe
from treadle.vision.networks.pretrained import backbones
from treadle.vision.networks.pretrained.backbones import Backbone, VisionTransformer
from treadle.vision.networks.pretrained.weights import Pretrained
from treadle.vision.options.values import on_hub

_BACKBONE = "backbone."


class Classifier(nn.Module):
    def __init__(self, backbone: Backbone, head: nn.Linear) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))


class BackboneNetwork(torch_model.TorchNetwork):
    def __init__(self, backbone: Backbone, card: Card, head: Linear | None, notes: tuple[str, ...] = ()) -> None:
        self.backbone = backbone
        self.stride = backbone.stride
        self.transformer = backbone if isinstance(backbone, VisionTransformer) else None
        if self.transformer:
            width = 2 * backbone.model.config.hidden_size * backbone.spec.pooled_blocks
        else:
            width = torch_model.trial(backbone, probe(card.shape, 1).permute(0, 3, 1, 2) / 255, card).shape[1]
        module = Classifier(backbone, nn.Linear(width, len(card.class_names)))
        torch_model.take_pixels(module, card)
        super().__init__(module, card, "head", notes, pretrained=True)
        self.set_linear(head or Linear(torch.zeros_like(module.head.weight), torch.zeros_like(module.head.bias)))

    @property
    def feature_widths(self) -> list[int]:
        width = self.module.get_submodule("head").in_features
        return sorted({width // (self.backbone.spec.pooled_blocks or 1), width})  # type: ignore[arg-type, operator]

    def takes(self, card: Card) -> bool:
        return min(card.shape[:2]) >= self.stride if self.transformer else super().takes(card)

    def tokens(self, pixels: Tensor) -> Tensor:
        """Return what the frozen blocks make of images. `logits` and `features` take that in place of pixels."""
        assert self.transformer
        with torch_model.inferring(self.module):
            return self.transformer.tokens(torch_model.normalised(self.card, self.module, pixels))

    def freeze(self, depth: float) -> None:
        if self.transformer is None:
            return super().freeze(depth)
        blocks = self.transformer.blocks
        first = len(blocks) - (max(round(depth * len(blocks)), 1) if depth else 0)
        self.transformer.cut = min(first, len(blocks) - self.backbone.spec.pooled_blocks)
        if depth < 1:
            self.backbone.requires_grad_(False).eval()
            for layer in (*blocks[first:], self.backbone.model.layernorm) if depth else ():
                layer.requires_grad_(True).train()
        return None

    def _stored(self) -> Tensors:
        head = self.module.get_submodule("head").state_dict(prefix="head.")
        return {_BACKBONE + name: tensor for name, tensor in self.backbone.stored().items()} | head


def from_weights(job: Job, weights: Pretrained) -> BackboneNetwork:
    """Start from a model of transformers or timm, or from an earlier run's."""
    if job.recipe.norm_layer:
        raise InputError(f"norm-layer is for Keras models, and {weights.name} is a torch module; leave it out")
    if earlier := weights.card:
        backbone, old = _restored(weights, earlier)
        card = earlier.continued(job, Path(weights.name), backbone.stride)
        note = head_note(earlier.class_names, card.class_names)
        return BackboneNetwork(backbone, card, old.carried_over(earlier.class_names, card.class_names), (note,))
    name = weights.name.partition("@")[0] if on_hub(weights.name) else _folder_name(Path(weights.name))
    backbone = backbones.build(name, backbones.spec_of(weights.config), weights.tensors, new=True)
    config, notes = getattr(backbone.model, "config", None), list[str]()
    if (habits := weights.habits) is None:
        side = getattr(config, "image_size", None)
        habits = Habits((side, side) if isinstance(side, int) else (224, 224))
        notes.append("it has no preprocessor_config.json, so images are prepared as for ImageNet")
    habits = habits._replace(channels=habits.channels or getattr(config, "num_channels", 3))
    card = Card.for_job(job, name, habits, backbone.stride).model_copy(update={"backbone": backbone.spec})
    return BackboneNetwork(backbone, card, None, tuple(notes))


def load(weights: Pretrained, card: Card) -> BackboneNetwork:
    backbone, head = _restored(weights, card)
    return BackboneNetwork(backbone, card, head)


def _restored(weights: Pretrained, card: Card) -> tuple[Backbone, Linear]:
    assert card.backbone
    tensors = {key.removeprefix(_BACKBONE): t for key, t in weights.tensors.items() if key.startswith(_BACKBONE)}
    if not weights.tensors.keys() >= {"head.weight", "head.bias"}:
        raise InputError(f"{weights.name} is damaged: it has no head")
    head = Linear(weights.tensors["head.weight"], weights.tensors["head.bias"])
    return backbones.build(weights.name, card.backbone, tensors, new=False), head


def _folder_name(path: Path) -> str:
    return path.parent.name if path.suffix.lower() == ".safetensors" else path.name
