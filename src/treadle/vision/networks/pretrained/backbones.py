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
from treadle.vision.networks.model_card import BackboneSpec

POOLED_BLOCKS = 4
# Keys dropped from config.json: those that do not affect the backbone, or could make a library fetch or run code.
_DROPPED_KEYS = {"id2label", "label2id", "architectures", "auto_map", "custom_pipelines", "quantization_config"}
_DROPPED_KEYS |= {"transformers_weights", "transformers_version", "dtype", "torch_dtype", "num_labels", "pruned_heads"}
_DETECTOR_KEYS = {"backbone", "backbone_config", "num_queries"}


class Backbone(nn.Module):
    """Wraps a model that returns pooled features."""

    stride = 16
    """The input's height and width should be multiples of this."""

    def __init__(self, model: Any, spec: BackboneSpec) -> None:
        super().__init__()
        self.model = model
        self.spec = spec

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def file_tensors(self) -> Tensors:
        """Return the weights under the names that the library's own files use."""
        return self.model.state_dict()


class _TransformersBackbone(Backbone):
    def __init__(self, model: Any, spec: BackboneSpec) -> None:
        super().__init__(model, spec)
        self._kwargs = _interpolation_kwargs(model.forward)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images, **self._kwargs)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        last = output.last_hidden_state
        return last.mean((2, 3) if last.ndim == 4 else 1)

    def file_tensors(self) -> Tensors:
        """Return what `save_pretrained` writes, because `state_dict` keys change between versions of transformers."""
        with tempfile.TemporaryDirectory() as folder, _quietly():
            self.model.save_pretrained(folder)
            # Read and not mapped, because Windows cannot delete a mapped file.
            contents = map(Path.read_bytes, Path(folder).glob("*.safetensors"))
            return {name: tensor for content in contents for name, tensor in safetensors.torch.load(content).items()}


class VisionTransformer(_TransformersBackbone):
    """Returns the class token and the mean patch token of each of the last `pooled_blocks` blocks, last block first.

    The frozen blocks need to run only once for an image: `forward` takes the 3-D output of `tokens` in place of images.
    """

    def __init__(self, model: Any, spec: BackboneSpec) -> None:
        super().__init__(model, spec)
        self.stride = model.config.patch_size
        self.prefix_tokens = 1 + getattr(model.config, "num_register_tokens", 0) + (model.config.model_type == "deit")
        """The number of class, register and distillation tokens before the patches."""
        self.cached_blocks = len(self.blocks) - spec.pooled_blocks
        """The number of leading blocks that `tokens` runs."""
        self._kwargs = _interpolation_kwargs(model.embeddings.forward)

    @property
    def blocks(self) -> nn.ModuleList:
        return _blocks(self.model)

    def tokens(self, images: Tensor) -> Tensor:
        x = self.model.embeddings(images, **self._kwargs)
        for index in range(self.cached_blocks):
            x = self.blocks[index](x)
        return x

    def forward(self, images: Tensor) -> Tensor:
        x = images if images.ndim == 3 else self.tokens(images)
        parts: list[Tensor] = []
        for index in range(self.cached_blocks, len(self.blocks)):
            x = self.blocks[index](x)
            if index >= len(self.blocks) - self.spec.pooled_blocks:
                normed = self.model.layernorm(x)
                parts = [normed[:, 0], normed[:, self.prefix_tokens :].mean(1), *parts]
        return torch.cat(parts, 1)


def spec_of(config: dict[str, Any]) -> BackboneSpec:
    """Return the `BackboneSpec` for a config.json. Its `pooled_blocks` is provisional: `build` sets the final value."""
    if "architecture" in config:
        classes = config.get("num_classes", config.get("pretrained_cfg", {}).get("num_classes", 1000))
        arguments = {"num_classes": classes, **config.get("model_args", {})}
        return BackboneSpec(library="timm", config={"architecture": config["architecture"], "model_args": arguments})
    return BackboneSpec(library="transformers", config=_sanitised(config), pooled_blocks=POOLED_BLOCKS)


def build(name: str, spec: BackboneSpec, tensors: Tensors, *, has_head: bool) -> Backbone:
    """Build a backbone from `tensors`. `has_head` means that `tensors` still includes the original classifier."""
    try:
        with _quietly():
            if spec.library == "timm":
                backbone = _build_timm(name, spec, tensors, has_head)
            else:
                backbone = _build_transformers(name, spec, tensors)
    except InputError:
        raise
    except Exception as error:  # Both libraries raise every kind of error for a bad config.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{name} cannot be built by {spec.library}: {type(error).__name__}: {cause}") from error
    return backbone.float().requires_grad_(True).train()


def _build_timm(name: str, spec: BackboneSpec, tensors: Tensors, has_head: bool) -> Backbone:
    if importlib.util.find_spec("timm") is None:
        raise InputError(f"{name} is a model of timm, which is not installed; run `pip install timm`")
    import timm

    architecture, arguments = spec.config["architecture"], spec.config["model_args"]
    if ":" in architecture or not timm.is_model(architecture):
        raise InputError(f"{name} is a {architecture}, which timm {timm.__version__} does not have; upgrade timm")
    if fetching := [key for key in arguments if key.startswith(("pretrained", "checkpoint", "cache"))]:
        raise UnsupportedError(f"{name} has the argument {fetching[0]}, which would have timm read other files")
    model = timm.create_model(architecture, **arguments)
    if has_head:
        model.load_state_dict(tensors)
    model.reset_classifier(0)  # A distilled model has two classifiers, and this removes both.
    if not has_head:
        model.load_state_dict(tensors)
    return Backbone(model, spec)


def _build_transformers(name: str, spec: BackboneSpec, tensors: Tensors) -> Backbone:
    import transformers
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    settings = _sanitised(spec.config)
    if (model_type := str(settings.get("model_type"))) not in CONFIG_MAPPING:
        raise UnsupportedError(
            f"{name} is a {model_type}, which transformers {transformers.__version__} lacks, and treadle runs no "
            "code from a model's repository; upgrade transformers, or choose another model"
        )
    refusal = UnsupportedError(f"{name} is a {model_type}, not an image backbone; choose another model")
    if settings.keys() & _DETECTOR_KEYS:  # Refuse object detectors, because building one downloads its backbone.
        raise refusal
    config = CONFIG_MAPPING[model_type].from_dict(settings)
    config = getattr(config, "vision_config", config)
    model_class: Any = MODEL_MAPPING.get(type(config), None)
    if getattr(model_class, "main_input_name", None) != "pixel_values":
        raise refusal
    if hasattr(config, "mask_ratio"):  # By default a masked autoencoder drops most patches.
        config.mask_ratio = 0.0
    # Build ViT and DeiT without the pooler, because their classifiers' files have no weights for it.
    unpooled = model_type in ("vit", "deit") and _has_parameter(model_class, "add_pooling_layer")
    model, loading_info = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(tensors),
        dtype=torch.float32,
        output_loading_info=True,
        use_kernels=False,  # Otherwise, on a GPU, transformers downloads code from the Hub to replace some layers.
        **({"add_pooling_layer": False} if unpooled else {}),
    )
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.endswith("mask_token")):
        raise InputError(f"{name} does not fit its configuration: it has no weights for {missing[0]}")
    for weight in model.parameters():
        weight.data = weight.data.clone()  # Copy, because a later run may replace the memory-mapped file.
    if spec.pooled_blocks and _is_plain_vit(model):
        pooled_blocks = min(spec.pooled_blocks, len(_blocks(model)))
        return VisionTransformer(model, spec.model_copy(update={"pooled_blocks": pooled_blocks}))
    return _TransformersBackbone(model, spec.model_copy(update={"pooled_blocks": 0}))


def _is_plain_vit(model: Any) -> bool:
    """Whether the model is exactly embeddings, then blocks, then a norm, so that its blocks can be run one by one."""
    try:
        side = 2 * model.config.patch_size
        images = torch.randn(1, model.config.num_channels, side, side, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            x = model.embeddings(images, **_interpolation_kwargs(model.embeddings.forward))
            for block in _blocks(model):
                x = block(x)
            whole = model(images, **_interpolation_kwargs(model.forward)).last_hidden_state
            return hasattr(model.embeddings, "cls_token") and torch.allclose(model.layernorm(x), whole, atol=1e-5)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False


def _blocks(model: Any) -> nn.ModuleList:
    return model.layers if hasattr(model, "layers") else model.encoder.layer


def _interpolation_kwargs(forward: Any) -> dict[str, bool]:
    return {"interpolate_pos_encoding": True} if _has_parameter(forward, "interpolate_pos_encoding") else {}


def _has_parameter(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _sanitised(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _sanitised(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key in _DROPPED_KEYS or key.startswith("_") or key.endswith("implementation"))
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bars, and its warning about the classifier's unused weights."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
