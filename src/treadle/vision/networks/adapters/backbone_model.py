"""The default kind of model: a pretrained backbone from transformers or timm, and a linear head."""

from pathlib import Path

import torch
from torch import Tensor, nn

from treadle.engine.core import Tensors
from treadle.errors import InputError
from treadle.vision.job import Job
from treadle.vision.networks.adapters import torch_model
from treadle.vision.networks.input_format import InputFormat
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import LinearHead, describe_head, noise_images
from treadle.vision.networks.pretrained import backbones
from treadle.vision.networks.pretrained.backbones import Backbone, VisionTransformer
from treadle.vision.networks.pretrained.weights import Pretrained
from treadle.vision.options.values import on_hub

_PREFIX = "backbone."


class Classifier(nn.Module):
    def __init__(self, backbone: Backbone, head: nn.Linear) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))


class BackboneNetwork(torch_model.TorchNetwork):
    def __init__(
        self, backbone: Backbone, card: ModelCard, head: LinearHead | None, notes: tuple[str, ...] = ()
    ) -> None:
        self.backbone = backbone
        self.stride = backbone.stride
        self.transformer = backbone if isinstance(backbone, VisionTransformer) else None
        if self.transformer:
            width = 2 * backbone.model.config.hidden_size * backbone.spec.pooled_blocks
        else:
            images = noise_images(card.shape, 1).permute(0, 3, 1, 2) / 255
            width = torch_model.try_forward(backbone, images, card).shape[1]
        module = Classifier(backbone, nn.Linear(width, len(card.class_names)))
        torch_model.add_pixel_hook(module, card)
        super().__init__(module, card, "head", notes, pretrained=True)
        self.set_linear_head(head or LinearHead(*map(torch.zeros_like, self.head)))

    @property
    def is_traceable(self) -> bool:
        return True  # transformers or timm built it from a configuration, and no user code can reach it.

    @property
    def feature_widths(self) -> list[int]:
        width = self.module.get_submodule("head").in_features
        return sorted({width // (self.backbone.spec.pooled_blocks or 1), width})  # type: ignore[arg-type, operator]

    def accepts(self, card: ModelCard) -> bool:
        return min(card.shape[:2]) >= self.stride if self.transformer else super().accepts(card)

    def tokens(self, pixels: Tensor) -> Tensor:
        """Return the output of the frozen blocks. `logits` and `features` accept it in place of pixels."""
        assert self.transformer
        with torch_model.eval_no_grad(self.module):
            return self.transformer.tokens(torch_model.normalise(self.card, self.module, pixels))

    def freeze(self, depth: float) -> None:
        if self.transformer is None:
            super().freeze(depth)
            return
        blocks = self.transformer.blocks
        first_trained = len(blocks) - (max(round(depth * len(blocks)), 1) if depth else 0)
        self.transformer.cached_blocks = min(first_trained, len(blocks) - self.backbone.spec.pooled_blocks)
        if depth < 1:
            self.backbone.requires_grad_(False).eval()
            for layer in (*blocks[first_trained:], self.backbone.model.layernorm) if depth else ():
                layer.requires_grad_(True).train()

    def _tensors_to_save(self) -> Tensors:
        head = self.module.get_submodule("head").state_dict(prefix="head.")
        return {_PREFIX + name: tensor for name, tensor in self.backbone.file_tensors().items()} | head


def from_weights(job: Job, weights: Pretrained) -> BackboneNetwork:
    """Build a network with the job's classes, from transformers or timm weights or from an earlier run's model."""
    if job.recipe.norm_layer:
        raise InputError(f"norm-layer is for Keras models, and {weights.name} is a torch module; leave it out")
    if old_card := weights.card:
        backbone, old_head = _load_backbone_and_head(weights, old_card)
        card = old_card.for_next_run(job, Path(weights.name), backbone.stride)
        known = old_card.names_for(card.task)
        return BackboneNetwork(
            backbone, card, old_head.for_classes(known, card.class_names), (describe_head(known, card),)
        )
    path = Path(weights.name)
    folder = path.parent if path.suffix.lower() == ".safetensors" else path
    name = weights.name.partition("@")[0] if on_hub(weights.name) else folder.name
    backbone = backbones.build(name, backbones.spec_of(weights.config), weights.tensors, has_head=True)
    config, notes = getattr(backbone.model, "config", None), list[str]()
    if (input_format := weights.input_format) is None:
        side = getattr(config, "image_size", None)
        input_format = InputFormat((side, side) if isinstance(side, int) else (224, 224))
        notes.append("no preprocessor_config.json found, so using ImageNet's preprocessing")
    input_format = input_format._replace(channels=input_format.channels or getattr(config, "num_channels", 3))
    card = ModelCard.for_job(job, name, input_format, backbone.stride).model_copy(update={"backbone": backbone.spec})
    return BackboneNetwork(backbone, card, None, tuple(notes))


def load(weights: Pretrained, card: ModelCard) -> BackboneNetwork:
    backbone, head = _load_backbone_and_head(weights, card)
    return BackboneNetwork(backbone, card, head)


def _load_backbone_and_head(weights: Pretrained, card: ModelCard) -> tuple[Backbone, LinearHead]:
    assert card.backbone
    tensors = {key.removeprefix(_PREFIX): t for key, t in weights.tensors.items() if key.startswith(_PREFIX)}
    if not weights.tensors.keys() >= {"head.weight", "head.bias"}:
        raise InputError(f"{weights.name} is damaged: it has no head")
    head = LinearHead(weights.tensors["head.weight"], weights.tensors["head.bias"])
    return backbones.build(weights.name, card.backbone, tensors, has_head=False), head
