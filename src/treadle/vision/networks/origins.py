"""Decides which kind of model the options or a path mean. Keras and ONNX are loaded only if they are needed."""

from dataclasses import replace
from pathlib import Path

import torch

from treadle.errors import InputError
from treadle.vision.job import Job
from treadle.vision.networks import factories, of_torch, pretrained
from treadle.vision.networks.network import Network
from treadle.vision.run_directory import model_in
from treadle.vision.values import HUB_PREFIXES, MODEL_FILES, MODEL_NAMES


def build(job: Job) -> Network:
    """Return the model that a job starts from."""
    name, source = job.recipe.model_name, job.recipe.weights
    torch.manual_seed(job.recipe.seed)
    if source and not source.startswith(HUB_PREFIXES):
        if not Path(source).exists():
            raise InputError(
                f"weights={source} does not exist; give a file or a run, "
                "or name a model on the Hub, as in timm/resnet18.a1_in1k or hf-hub:OWNER/NAME"
            )
        source = str(model_in(Path(source)))
    if source and source.lower().endswith(MODEL_FILES):
        network = _from_file(job, Path(source))
        if name not in (None, network.card.model_name):
            raise InputError(f"{source} is a {network.card.model_name}, but model-name={name}; leave that out")
        return network
    if name and name.lower().endswith(MODEL_FILES):
        if source:
            raise InputError(f"{name} has weights of its own; leave out --weights")
        return _from_file(job, model_in(Path(name)))

    weights = pretrained.read(source) if source else None
    if name is None and weights and weights.card:
        module, earlier = of_torch.rebuild(weights, Path(weights.name), trust=False)
        job = replace(job, recipe=job.recipe.model_copy(update={"model_args": earlier.model_args}))
        return of_torch.from_module(job, module, earlier.model_name, weights)

    from treadle.vision.networks import of_keras

    of_keras.seed(job)
    if name is not None and name not in MODEL_NAMES:
        return _from_factory(job, name, weights)
    if weights:
        return of_keras.pretrained_resnet(job, weights)
    if name is None:
        raise InputError("model-name is empty; give one, or --weights")
    return of_keras.built_in(job, name)


def load(path: Path, *, trust: bool = False) -> Network:
    """Return the model in a file that training or export has written."""
    if path.suffix.lower() == ".onnx":
        from treadle.vision.networks import of_onnx

        return of_onnx.load(path)
    if path.suffix.lower() == ".keras":
        from treadle.vision.networks import of_keras

        return of_keras.load(path, trust=trust)
    weights = pretrained.read(str(path.absolute()))  # A run directory may be called timm.
    return of_torch.TorchNetwork(*of_torch.rebuild(weights, path, trust=trust), weights)


def _from_file(job: Job, path: Path) -> Network:
    if path.suffix.lower() == ".onnx":
        from treadle.vision.networks import of_onnx

        return of_onnx.from_file(job, path)
    from treadle.vision.networks import of_keras

    of_keras.seed(job)
    return of_keras.from_file(job, path)


def _from_factory(job: Job, name: str, weights: pretrained.Pretrained | None) -> Network:
    from treadle.vision.networks import of_keras

    model = factories.call(name, job.recipe.model_args, len(job.data.class_names), job.data.shape)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}; it must return a Keras model or a torch module")
    network: Network
    if not hasattr(model, "stateless_call"):
        network = of_torch.from_module(job, model, name, weights)
    elif weights:
        raise InputError(f"{weights.name} holds a torch module's weights, but {name} returned a Keras model")
    else:
        network = of_keras.from_model(job, model, name)
    factories.vouch_for(network.card)
    return network
