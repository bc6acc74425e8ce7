"""Decides which kind of model the options or a path mean. Keras and ONNX are loaded only if they are needed."""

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
from treadle.vision.data.splits.lineage import card_of
from treadle.vision.job import Job
from treadle.vision.networks import factories
from treadle.vision.networks.adapters import backbone_model, user_module
from treadle.vision.networks.network import Network
from treadle.vision.networks.pretrained import model_folder
from treadle.vision.networks.pretrained.model_folder import CONFIG
from treadle.vision.networks.pretrained.weights import Pretrained, read_weights
from treadle.vision.options.values import MODEL_FILES, MODEL_NAMES, NO_WEIGHTS, on_hub
from treadle.vision.runs.directory import model_in


def build(job: Job) -> Network:
    """Return the model that a job starts from."""
    return build_pinned(job)[0]


def build_pinned(job: Job) -> tuple[Network, str | None]:
    """Also return the job's `weights` with its commit, if it is a name on the Hub."""
    name, (source, pinned) = job.recipe.model_name, locate(job)
    torch.manual_seed(job.recipe.seed)
    if source and source.suffix.lower() in MODEL_FILES:
        network = _from_file(job, source)
        if job.recipe.pretrained_weights and name not in (None, network.card.model_name):
            raise InputError(f"{source} is a {network.card.model_name}, but model-name={name}; leave that out")
        network.continued = not set(card_of(source).get("class_names", ())).isdisjoint(network.card.class_names)
        return network, None
    shown = pinned or (job.recipe.pretrained_weights if job.start else None)
    weights = read_weights(source, shown) if source else None
    network = _from_weights(job, name, weights)
    if weights and weights.card:
        network.continued = not set(weights.card.class_names).isdisjoint(network.card.class_names)
    return network, pinned


def locate(job: Job) -> tuple[Path | None, str | None]:
    """Return the file or folder that has the starting weights, and their name with its commit if they are the Hub's."""
    name, weights = job.recipe.model_name, job.recipe.pretrained_weights
    if name and name.lower().endswith(MODEL_FILES):
        if job.recipe.weights:
            raise InputError(f"{name} has weights of its own; leave out --weights")
        return job.start or model_in(Path(name)), None
    if job.start or weights is None:
        return job.start, weights if weights and on_hub(weights) else None
    if on_hub(weights):
        from treadle.vision.networks.pretrained import hub

        return hub.fetch(weights)
    if not Path(weights).exists():
        raise InputError(
            f"weights={weights} does not exist; give a file, a folder or a run, "
            "or name a model on the Hub, as in facebook/dinov2-small or hf-hub:OWNER/NAME"
        )
    return Path(weights) if Path(weights, CONFIG).is_file() else model_in(Path(weights)), None


def copy_start(job: Job, folder: Path) -> Path | None:
    """Copy the files of the starting weights into a folder, and return what `locate` is to give for them there."""
    if (source := locate(job)[0]) is None:
        return None
    folder.mkdir(exist_ok=True)
    if source.suffix.lower() == ".onnx":  # It may have external data.
        from treadle.onnx import files as onnx_files

        onnx_files.write(onnx_files.read(source), folder / source.name)
    else:
        for path in [source] if source.suffix.lower() == ".keras" else model_folder.all_files(source):
            with files.replacing(folder / path.name) as scratch:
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
    return user_module.adapted(*user_module.rebuild(weights, path, trust=trust), weights, [], pretrained=True)


def _from_weights(job: Job, name: str | None, weights: Pretrained | None) -> Network:
    if name is not None and name not in MODEL_NAMES:
        return _from_factory(job, name, weights)
    if weights and _is_backbone(weights):
        if name is not None:
            raise InputError(f"{weights.name} is not a {name}; leave out model-name")
        return backbone_model.from_weights(job, weights)
    if name is None and weights and weights.card:
        module, earlier = user_module.rebuild(weights, Path(weights.name), trust=False)
        job = replace(job, recipe=job.recipe.model_copy(update={"model_args": earlier.model_args}))
        return user_module.from_module(job, module, earlier.model_name, weights, pretrained=True)

    from treadle.vision.networks.adapters import keras_model

    keras_model.seed(job)
    if weights:
        return keras_model.pretrained_resnet(job, weights)
    if name is None:
        raise InputError("model-name is empty; give one, or --weights")
    return keras_model.built_in(job, name)


def _is_backbone(weights: Pretrained) -> bool:
    """timm's plain ResNets are the built-in ones, with Graphcore's layer names."""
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

    keras_model.seed(job)
    return keras_model.from_file(job, path)


def _from_factory(job: Job, name: str, weights: Pretrained | None) -> Network:
    model = _call(job, name, job.recipe.seed)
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
    factories.vouch_for(network.card)
    return network


def _call(job: Job, name: str, seed: int) -> object:
    """Keras draws from Python's generator, so a function that imports it is seeded too."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if "keras" in sys.modules:
        sys.modules["keras"].utils.set_random_seed(seed)
    return factories.call(name, job.recipe.model_args, len(job.data.class_names), job.data.shape)


def _is_trained(job: Job, name: str, module: nn.Module) -> bool:
    """A new module's norms scale every channel alike, and its other weights follow the seed."""
    if job.recipe.freeze_backbone or job.recipe.model_args.get("pretrained"):
        return True
    norms = [layer for layer in module.modules() if "Norm" in type(layer).__name__]
    if scales := [
        w for layer in norms if isinstance(w := getattr(layer, "weight", None), torch.Tensor) and not is_lazy(w)
    ]:
        return any(bool((scale != scale.flatten()[0]).any()) for scale in scales) and _ignores_seed(job, name, module)
    return _ignores_seed(job, name, module)


def _ignores_seed(job: Job, name: str, module: nn.Module) -> bool:
    """Whether the function gives most kernels the same values under another seed, without setting one of its own."""
    if torch.initial_seed() != job.recipe.seed or any(map(is_lazy, module.parameters())):
        return False
    with torch.random.fork_rng(devices=[]):
        other = _call(job, name, seed := (job.recipe.seed + 1) % 2**32)
        if torch.initial_seed() != seed or not isinstance(other, nn.Module):
            return False
    pairs = [(a, b) for a, b in zip(module.parameters(), other.parameters(), strict=False) if a.ndim > 1]
    return 2 * sum(torch.equal(a, b) for a, b in pairs) >= max(len(pairs), 1)
