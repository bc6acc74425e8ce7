"""Torch modules, which take normalised images with the channels first.

Hooks adapt a module to pixels and logits, so its names stay its own, in splits and in model.safetensors.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle import files
from treadle.engine.frame import Tensors
from treadle.engine.module import program_for
from treadle.errors import DimensionError, InputError
from treadle.vision.job import Job
from treadle.vision.networks import factories, tracing
from treadle.vision.networks.card import KEY, Card, Habits
from treadle.vision.networks.network import Network, are_probabilities, probe
from treadle.vision.networks.pretrained import Pretrained

if TYPE_CHECKING:
    from onnx import ModelProto


class TorchNetwork(Network):
    suffix = ".safetensors"

    def __init__(self, module: nn.Module, card: Card, weights: Pretrained | None, *, frozen: bool = False) -> None:
        if not list(module.parameters()):
            raise InputError(f"{card.model_name} has no weights to train")
        self.module = module
        module.register_forward_pre_hook(lambda own, inputs: _normalised(card, inputs[0], next(own.parameters()).dtype))
        module.register_forward_hook(lambda _, __, output: _first_tensor(output))
        name, fresh = _fit_head(module, card)
        if weights is not None:
            fresh = not _load(module, weights, name, card)
        head = module.get_submodule(name)
        if frozen:
            module.requires_grad_(False).eval()
            module.training = True  # Or the engine would put all of it back into training mode.
            head.requires_grad_(True).train()
        notes = [f"it has a new head for {len(card.class_names):,} classes"] if fresh else []
        super().__init__(card, program_for(module, None), list(head.parameters()), notes)

    def save(self, path: Path) -> None:
        tensors = {
            name: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True).contiguous()
            for name, tensor in self.module.state_dict().items()
        }
        with files.replacing(path) as scratch:
            scratch.write_bytes(safetensors.torch.save(tensors, {KEY: self.card.to_json()}))

    def to_onnx(self) -> "ModelProto":
        return tracing.to_onnx(self.module, self.card)


def from_module(job: Job, module: nn.Module, name: str, weights: Pretrained | None) -> TorchNetwork:
    if job.recipe.norm_layer:
        raise InputError(f"norm-layer is for Keras models, and {name} is a torch module; leave it out")
    habits = weights.habits if weights else None
    if habits is None and isinstance(config := getattr(module, "pretrained_cfg", None), Mapping):
        habits = Habits.of_timm(dict(config))
    first = next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if habits is None or first not in (None, habits.channels):
        habits = Habits(habits.size if habits else None, first)
    return TorchNetwork(module, Card.for_job(job, name, habits), weights, frozen=job.recipe.freeze_backbone)


def rebuild(weights: Pretrained, path: Path, *, trust: bool) -> tuple[nn.Module, Card]:
    """Return a new module of the kind that a run's model.safetensors is of."""
    if (card := weights.card) is None:
        raise InputError(f"{path} was not written by treadle, so its model and classes are unknown")
    factories.check_trusted(card, path, trust=trust)
    return factories.call(card.model_name, card.model_args, len(card.class_names), card.shape), card


def _normalised(card: Card, images: Tensor, dtype: torch.dtype) -> Tensor:
    x = images.to(dtype)
    if card.standardise_images:
        x = F.layer_norm(x / 255, card.shape, eps=card.least_variance)
    else:
        x = x * x.new_tensor(card.scale) + x.new_tensor(card.offset)
    return x.permute(0, 3, 1, 2)


def _first_tensor(output: Any) -> Any:
    """Auxiliary heads and hidden states come after the logits."""
    if isinstance(output, Mapping):
        return output.get("logits", next(iter(output.values())))
    return output[0] if isinstance(output, (tuple, list)) else output


def _fit_head(module: nn.Module, card: Card) -> tuple[str, bool]:
    """See that the module gives a logit for each class. Return its last layer, and whether that is new."""
    called = [""]
    layers = {name: layer for name, layer in module.named_modules() if list(layer.parameters(recurse=False))}
    hooks = [layer.register_forward_hook(lambda *_, name=name: called.append(name)) for name, layer in layers.items()]
    output = _try(module, card)
    for hook in hooks:
        hook.remove()
    if are_probabilities(output):
        module.register_forward_hook(lambda _, __, output: output.clamp(min=1e-30).log())
    name, classes = called[-1], len(card.class_names)
    if output.shape[1:] == (classes,):
        return name, False
    if not (name and isinstance(old := layers[name], nn.Linear) and output.shape[1:] == (old.out_features,)):
        raise DimensionError(
            f"{card.model_name} gives {tuple(output.shape[1:])} for {classes} classes, and has no Linear to replace"
        )
    module.set_submodule(name, nn.Linear(old.in_features, classes))
    return name, True


def _try(module: nn.Module, card: Card) -> Tensor:
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with torch.no_grad():
            return module.float().eval()(probe(card.shape))
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        shape = "x".join(map(str, card.shape))
        raise InputError(f"{card.model_name} fails on images of {shape}; try --image-size: {error}") from error
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def _load(module: nn.Module, weights: Pretrained, head: str, card: Card) -> bool:
    """Load all but a head that is for other classes. Return whether the head was loaded."""
    own, given = module.state_dict(), dict(weights.tensors)
    heads = [key for key in own if key.rpartition(".")[0] == head]
    fits = all(key in given and given[key].shape == own[key].shape for key in heads)
    fits = fits and (weights.card is None or weights.card.class_names == card.class_names)
    fresh: Tensors = {} if fits else {key: own[key] for key in heads}
    try:
        module.load_state_dict(given | fresh)
    except RuntimeError as error:
        raise InputError(
            f"{weights.name} does not fit {card.model_name}: {str(error).splitlines()[1].strip()[:300]}"
        ) from None
    return fits
