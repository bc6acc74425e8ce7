"""Models of transformers and timm as backbones, which map normalised images to a vector of features."""

import importlib.util
import inspect
import io
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from treadle.engine.core import Tensors
from treadle.errors import InputError, UnsupportedError
from treadle.vision.networks.card import BackboneSpec

POOLED_BLOCKS = 4
# What does not shape the backbone, and what could have a library fetch or run code.
_DROPPED = {"id2label", "label2id", "architectures", "auto_map", "custom_pipelines", "quantization_config"}
_DROPPED |= {"transformers_weights", "transformers_version", "dtype", "torch_dtype", "num_labels", "pruned_heads"}


class Backbone(nn.Module):
    """Gives the model's pooled output."""

    stride = 16
    """The sides of an input are best a multiple of this."""

    def __init__(self, model: Any, spec: BackboneSpec) -> None:
        super().__init__()
        self.model = model
        self.spec = spec

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def stored(self) -> Tensors:
        """Return the weights, by the names that they have in the library's own files."""
        return self.model.state_dict()


class _OfTransformers(Backbone):
    def __init__(self, model: Any, spec: BackboneSpec) -> None:
        super().__init__(model, spec)
        self._options = _resizing(model.forward)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images, **self._options)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        last = output.last_hidden_state
        return last.mean((2, 3) if last.ndim == 4 else 1)

    def stored(self) -> Tensors:
        """transformers renames its modules between versions, and translates the names as it reads and writes."""
        with tempfile.TemporaryDirectory() as folder, _quietly():
            self.model.save_pretrained(folder)
            return {k: t for p in Path(folder).glob("*.safetensors") for k, t in safetensors.torch.load_file(p).items()}


class VisionTransformer(_OfTransformers):
    """Gives the class token and the mean patch token of each of the last blocks, the last block first.

    Its frozen blocks need to run only once for an image: an input of three axes is what `tokens` returned.
    """

    def __init__(self, model: Any, spec: BackboneSpec) -> None:
        super().__init__(model, spec)
        self.stride = model.config.patch_size
        self.prefix = 1 + getattr(model.config, "num_register_tokens", 0) + (model.config.model_type == "deit")
        """The tokens before the patches."""
        self.cut = len(self.blocks) - spec.pooled_blocks
        """The first block that `tokens` does not run."""
        self._options = _resizing(model.embeddings.forward)

    @property
    def blocks(self) -> nn.ModuleList:
        return _blocks(self.model)

    def tokens(self, images: Tensor) -> Tensor:
        x = self.model.embeddings(images, **self._options)
        for place in range(self.cut):
            x = self.blocks[place](x)
        return x

    def forward(self, images: Tensor) -> Tensor:
        x, parts = images if images.ndim == 3 else self.tokens(images), list[Tensor]()
        for place in range(self.cut, len(self.blocks)):
            x = self.blocks[place](x)
            if place >= len(self.blocks) - self.spec.pooled_blocks:
                normed = self.model.layernorm(x)
                parts = [normed[:, 0], normed[:, self.prefix :].mean(1), *parts]
        return torch.cat(parts, 1)


def spec_of(config: dict[str, Any]) -> BackboneSpec:
    """Return what to store of a config.json. Whether its blocks are pooled is for `build` to find."""
    if "architecture" in config:
        classes = config.get("num_classes", config.get("pretrained_cfg", {}).get("num_classes", 1000))
        arguments = {"num_classes": classes, **config.get("model_args", {})}
        return BackboneSpec(library="timm", config={"architecture": config["architecture"], "model_args": arguments})
    return BackboneSpec(library="transformers", config=_harmless(config), pooled_blocks=POOLED_BLOCKS)


def build(name: str, spec: BackboneSpec, tensors: Tensors, *, new: bool) -> Backbone:
    """Return a backbone with these weights. It is `new` if they are the library's own file, with a head in it."""
    try:
        with _quietly():
            backbone = (
                _of_timm(name, spec, tensors, new) if spec.library == "timm" else _of_transformers(name, spec, tensors)
            )
    except InputError:
        raise
    except Exception as error:  # The libraries raise errors of every kind for a configuration that is not theirs.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{name} cannot be built by {spec.library}: {type(error).__name__}: {cause}") from error
    return backbone.float().requires_grad_(True).train()


def _of_timm(name: str, spec: BackboneSpec, tensors: Tensors, new: bool) -> Backbone:
    if importlib.util.find_spec("timm") is None:
        raise InputError(f"{name} is a model of timm, which is not installed; run `pip install timm`")
    import timm

    architecture, arguments = spec.config["architecture"], spec.config["model_args"]
    if ":" in architecture or not timm.is_model(architecture):
        raise InputError(f"{name} is a {architecture}, which timm {timm.__version__} does not have; upgrade timm")
    if fetching := [key for key in arguments if key.startswith(("pretrained", "checkpoint", "cache"))]:
        raise UnsupportedError(f"{name} has the argument {fetching[0]}, which would have timm read other files")
    model = timm.create_model(architecture, **arguments)
    if new:
        model.load_state_dict(tensors)
    model.reset_classifier(0)  # Both, if it has two.
    if not new:
        model.load_state_dict(tensors)
    return Backbone(model, spec)


def _of_transformers(name: str, spec: BackboneSpec, tensors: Tensors) -> Backbone:
    import transformers
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    settings = _harmless(spec.config)
    if (kind := str(settings.get("model_type"))) not in CONFIG_MAPPING:
        raise UnsupportedError(
            f"{name} is a {kind}, which transformers {transformers.__version__} does not have, and treadle runs no "
            "code from a model's repository; upgrade transformers, or choose another model"
        )
    refusal = UnsupportedError(f"{name} is a {kind}, not a model that gives the features of an image; choose another")
    if settings.keys() & {"backbone", "backbone_config", "num_queries"}:  # A detector would fetch its backbone.
        raise refusal
    config = CONFIG_MAPPING[kind].from_dict(settings)
    config = getattr(config, "vision_config", config)
    maker: Any = MODEL_MAPPING.get(type(config), None)
    if getattr(maker, "main_input_name", None) != "pixel_values":
        raise refusal
    if hasattr(config, "mask_ratio"):  # A masked autoencoder hides most patches.
        config.mask_ratio = 0.0
    # A classifier's file has no weights for the dense layer that some poolers have.
    unpooled = kind in ("vit", "deit") and _takes(maker, "add_pooling_layer")
    model, found = maker.from_pretrained(
        None,
        config=config,
        state_dict=dict(tensors),
        dtype=torch.float32,
        output_loading_info=True,
        **({"add_pooling_layer": False} if unpooled else {}),
    )
    if missing := sorted(key for key in found["missing_keys"] if not key.endswith("mask_token")):
        raise InputError(f"{name} does not fit its configuration: it has no weights for {missing[0]}")
    for weight in model.parameters():
        weight.data = weight.data.clone()  # They are views of the file, which a later run may replace.
    if spec.pooled_blocks and _is_plain(model):
        return VisionTransformer(
            model, spec.model_copy(update={"pooled_blocks": min(spec.pooled_blocks, len(_blocks(model)))})
        )
    return _OfTransformers(model, spec.model_copy(update={"pooled_blocks": 0}))


def _is_plain(model: Any) -> bool:
    """Whether the model is its embeddings, its blocks and a norm, with nothing between them."""
    try:
        side = 2 * model.config.patch_size
        images = torch.randn(1, model.config.num_channels, side, side, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            x = model.embeddings(images, **_resizing(model.embeddings.forward))
            for block in _blocks(model):
                x = block(x)
            whole = model(images, **_resizing(model.forward)).last_hidden_state
            return hasattr(model.embeddings, "cls_token") and torch.allclose(model.layernorm(x), whole, atol=1e-5)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False


def _blocks(model: Any) -> nn.ModuleList:
    return model.layers if hasattr(model, "layers") else model.encoder.layer


def _resizing(forward: Any) -> dict[str, bool]:
    return {"interpolate_pos_encoding": True} if _takes(forward, "interpolate_pos_encoding") else {}


def _takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _harmless(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _harmless(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key in _DROPPED or key.startswith("_") or key.endswith("implementation"))
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers draws progress bars, and lists the head's weights that a backbone has no use for."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
