"""Picks the adapter for a job's options or a model file. Keras and ONNX are imported only if they are needed."""

import importlib
import random
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from treadle import files
from treadle.errors import InputError
from treadle.vision.data.splits.lineage import read_card
from treadle.vision.job import Job
from treadle.vision.networks import user_function
from treadle.vision.networks.adapters import backbone_model, user_module
from treadle.vision.networks.network import Network, describe_head
from treadle.vision.networks.pretrained import model_folder
from treadle.vision.networks.pretrained.model_folder import CONFIG
from treadle.vision.networks.pretrained.weights import Pretrained, read_weights
from treadle.vision.options.values import MODEL_FILES, MODEL_NAMES, NO_WEIGHTS, on_hub
from treadle.vision.run_files.directory import model_in

_SMALL_WEIGHTS = 1e-3


def build(job: Job) -> Network:
    """Return the model that a job starts from."""
    return build_pinned(job)[0]


def build_pinned(job: Job) -> tuple[Network, str | None]:
    """Return the model, and for weights from the Hub their name as `OWNER/NAME@COMMIT`."""
    name, (source, pinned) = job.recipe.model_name, locate(job)
    torch.manual_seed(job.recipe.seed)
    if source and source.suffix.lower() in MODEL_FILES:
        network, pinned = _from_file(job, source), None
        if job.recipe.pretrained_weights and name not in (None, network.card.model_name):
            raise InputError(f"{source} is a {network.card.model_name}, but model-name={name}; leave that out")
        old_card = read_card(source)
        old_classes = old_card.get("class_names", ()) if old_card.get("task", "single-label") == job.data.task else ()
    else:
        display_name = pinned or (job.recipe.pretrained_weights if job.start_copy else None)
        weights = read_weights(source, display_name) if source else None
        network = _from_weights(job, name, weights)
        old_classes = weights.card.names_for(job.data.task) if weights and weights.card else ()
    network.has_trained_head = not set(old_classes).isdisjoint(network.card.class_names)
    if job.recipe.training and not network.has_trained_head:
        _initialise_head(job, network)
    return network, pinned


@torch.no_grad()
def _initialise_head(job: Job, network: Network) -> None:
    """Start a head for several labels at their frequencies, and one for regression at the targets' means.

    Otherwise the first updates are spent on large errors that say nothing about the images.
    """
    if job.data.task == "regression" and any(weight.ndim > 1 for weight in network.head):
        for weight in network.head:
            weight.copy_(torch.randn(weight.shape) * _SMALL_WEIGHTS * (weight.ndim > 1))
        kept, new = (describe_head(known, network.card) for known in (network.card.class_names, ()))
        network.notes = [new if note == kept else note for note in network.notes]
    elif job.data.task == "multi-label" and not network.pretrained and (head := network.linear_head()):
        labels = job.data.training.labels
        head.bias.copy_(torch.tensor((labels.sum(0) + 1) / (len(labels) + 2)).logit())


def locate(job: Job) -> tuple[Path | None, str | None]:
    """Return the path of the starting weights, and for weights from the Hub their name as `OWNER/NAME@COMMIT`."""
    name, weights = job.recipe.model_name, job.recipe.pretrained_weights
    if name and name.lower().endswith(MODEL_FILES):
        if job.recipe.weights:
            raise InputError(f"{name} has weights of its own; leave out --weights")
        return job.start_copy or model_in(Path(name)), None
    if job.start_copy or weights is None:
        return job.start_copy, weights if weights and on_hub(weights) else None
    if on_hub(weights):
        from treadle.vision.networks.pretrained import hub

        return hub.fetch(weights)
    if not Path(weights).exists():
        raise InputError(
            f"weights={weights} does not exist; give a file, a folder or a run, "
            "or name a model on the Hub, as in facebook/dinov2-small or hf-hub:OWNER/NAME"
        )
    return Path(weights) if Path(weights, CONFIG).is_file() else model_in(Path(weights)), None


def copy_starting_weights(job: Job, folder: Path) -> Path | None:
    """Copy the starting weights into `folder`, and return the path to load them from there."""
    if (source := locate(job)[0]) is None:
        return None
    folder.mkdir(exist_ok=True)
    if source.suffix.lower() == ".onnx":  # Rewritten, not copied, since it may have external data files.
        from treadle.onnx import files as onnx_files

        onnx_files.write(onnx_files.read(source), folder / source.name)
    else:
        for path in [source] if source.suffix.lower() == ".keras" else model_folder.all_files(source):
            with files.atomic_write(folder / path.name) as scratch:
                shutil.copyfile(path, scratch)
    return folder if source.is_dir() else folder / source.name


def load(path: Path, *, trust: bool = False) -> Network:
    """Return the model in a file that training or export has written."""
    if path.suffix.lower() == ".onnx":
        from treadle.vision.networks.adapters import onnx_model

        return onnx_model.load(path)
    if path.suffix.lower() == ".keras":
        from treadle.vision.networks.adapters import keras_model

        return keras_model.load(path, trust=trust)
    weights = read_weights(path.absolute())
    if weights.card and weights.card.backbone:
        return backbone_model.load(weights, weights.card)
    return user_module.adapt(*user_module.rebuild(weights, path, trust=trust), weights, [], pretrained=True)


def _from_weights(job: Job, name: str | None, weights: Pretrained | None) -> Network:
    if name is not None and name not in MODEL_NAMES:
        return _from_user_function(job, name, weights)
    if weights and _is_backbone(weights):
        if name is not None:
            raise InputError(f"{weights.name} is not a {name}; leave out model-name")
        return backbone_model.from_weights(job, weights)
    if name is None and weights and weights.card:
        module, old_card = user_module.rebuild(weights, Path(weights.name), trust=False)
        job = replace(job, recipe=job.recipe.model_copy(update={"model_args": old_card.model_args}))
        return user_module.from_module(job, module, old_card.model_name, weights, pretrained=True)

    from treadle.vision.networks.adapters import keras_model

    if weights:
        return keras_model.pretrained_resnet(job, weights)
    if name is None:
        raise InputError("model-name is empty; give one, or --weights")
    return keras_model.built_in(job, name)


def _is_backbone(weights: Pretrained) -> bool:
    """Whether an outside library (transformers, timm) builds the model. Plain timm ResNets use our Keras code."""
    if weights.card:
        return weights.card.backbone is not None
    if "architecture" in weights.config:
        return not re.fullmatch(r"resnet\d+", str(weights.config["architecture"])) or "model_args" in weights.config
    return "model_type" in weights.config


def _from_file(job: Job, path: Path) -> Network:
    if path.suffix.lower() == ".onnx":
        from treadle.vision.networks.adapters import onnx_model

        return onnx_model.from_file(job, path)
    from treadle.vision.networks.adapters import keras_model

    return keras_model.from_file(job, path)


def _from_user_function(job: Job, name: str, weights: Pretrained | None) -> Network:
    model = _call_seeded(job, name, job.recipe.seed)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}; it must return a Keras model or a torch module")
    network: Network
    if not hasattr(model, "stateless_call"):
        trained = job.recipe.weights != NO_WEIGHTS and (weights is not None or _is_trained(job, name, model))
        network = user_module.from_module(job, model, name, weights, pretrained=trained)
    elif weights:
        raise InputError(f"{weights.name} holds a torch module's weights, but {name} returned a Keras model")
    else:
        from treadle.vision.networks.adapters import keras_model

        network = keras_model.from_model(job, model, name)
    user_function.mark_trusted(network.card)
    return network


def _call_seeded(job: Job, name: str, seed: int) -> object:
    """Seed all RNGs, then call the user's function. Keras's initializers take their seeds from `random`."""
    # The function may be the first to import Keras, and so this module, which draws from `random` as it loads.
    importlib.import_module("rich.style")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if "keras" in sys.modules:
        sys.modules["keras"].utils.set_random_seed(seed)
    return user_function.call(name, job.recipe.model_args, len(job.data.class_names), job.data.shape)


def _is_trained(job: Job, name: str, module: nn.Module) -> bool:
    """Guess whether the function loaded weights. If not, a norm's scales are all equal or kernels vary by seed."""
    if job.recipe.freeze_backbone or job.recipe.model_args.get("pretrained"):
        return True
    norms = [layer for layer in module.modules() if "Norm" in type(layer).__name__]
    weights = [getattr(layer, "weight", None) for layer in norms]
    scales = [weight for weight in weights if isinstance(weight, torch.Tensor) and not is_lazy(weight)]
    untrained_norms = scales and all((scale == scale.flatten()[0]).all() for scale in scales)
    return not untrained_norms and _ignores_seed(job, name, module)


def _ignores_seed(job: Job, name: str, module: nn.Module) -> bool:
    """Rebuild the model with another seed, and return whether most kernels match. False if the function seeds torch."""
    if torch.initial_seed() != job.recipe.seed or any(map(is_lazy, module.parameters())):
        return False
    with torch.random.fork_rng(devices=[]):
        other = _call_seeded(job, name, seed := (job.recipe.seed + 1) % 2**32)
        if torch.initial_seed() != seed or not isinstance(other, nn.Module):
            return False
    pairs = [(a, b) for a, b in zip(module.parameters(), other.parameters(), strict=False) if a.ndim > 1]
    return 2 * sum(torch.equal(a, b) for a, b in pairs) >= max(len(pairs), 1)
