"""Adapts a user's torch module with hooks, so that it takes pixels and returns logits, or standardised targets."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import DimensionError, InputError
from treadle.vision.job import Job
from treadle.vision.networks import user_function
from treadle.vision.networks.adapters import torch_model
from treadle.vision.networks.adapters.torch_model import TorchNetwork, try_forward, weighted_layers
from treadle.vision.networks.input_format import InputFormat
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import LinearHead, describe_head, is_softmax, noise_images
from treadle.vision.networks.normalisation import detect_normalisation, first_layer_input
from treadle.vision.networks.pretrained.weights import Pretrained


def from_module(
    job: Job, module: nn.Module, name: str, weights: Pretrained | None, *, pretrained: bool
) -> TorchNetwork:
    if job.recipe.norm_layer:
        raise InputError(f"norm-layer is for Keras models, and {name} is a torch module; leave it out")
    input_format, notes = weights.input_format if weights else None, list[str]()
    if input_format is None and isinstance(config := getattr(module, "pretrained_cfg", None), Mapping):
        input_format = InputFormat.from_timm(config)
    in_channels = next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if input_format is None or (in_channels and input_format.channels not in (None, in_channels)):
        input_format = InputFormat(input_format.size if input_format else None, in_channels)
    if not (job.recipe.sets_normalisation or (weights and weights.card)):
        height, width, channels = ModelCard.for_job(job, name, input_format).shape

        def received(value: float) -> Tensor | None:
            layers = [layer for layer in weighted_layers(module).values() if not list(layer.children())]
            with torch_model.eval_no_grad(module):
                return first_layer_input(layers, lambda: module(torch.full((2, channels, height, width), float(value))))

        input_format, notes = detect_normalisation(input_format, received)
    card = ModelCard.for_job(job, name, input_format)
    card = card.inheriting(weights.card, job) if weights and weights.card else card
    return adapt(module, card, weights, notes, pretrained=pretrained)


def rebuild(weights: Pretrained, path: Path, *, trust: bool) -> tuple[nn.Module, ModelCard]:
    """Call the user's function again, to build the module that a run's model.safetensors was saved from."""
    if (card := weights.card) is None:
        raise InputError(f"{path} was not written by treadle, so its model and classes are unknown")
    user_function.check_trusted(card, path, trust=trust)
    return user_function.call(card.model_name, card.model_args, len(card.class_names), card.shape), card


def adapt(
    module: nn.Module, card: ModelCard, weights: Pretrained | None, notes: list[str], *, pretrained: bool
) -> TorchNetwork:
    if not list(module.parameters()):
        raise InputError(f"{card.model_name} has no weights to train")
    module.float().register_forward_hook(lambda _, __, output: _pick_logits(output))
    hook = torch_model.add_pixel_hook(module, card)
    try:
        try_forward(module, noise_images(card.shape), card)
    except InputError:  # Retry with contiguous input, because `x.view(len(x), -1)` fails on channels-last strides.
        hook.remove()
        torch_model.add_pixel_hook(module, card, contiguous=True)
    name, is_new, linear = _adapt_head(module, card)
    _support_batch_of_one(module, card)
    note = describe_head((), card) if is_new else None
    if weights is not None:
        note = _load_weights(module, weights, name, card)
    notes = [*notes, note] if note else notes
    return TorchNetwork(module, card, name, notes, pretrained=pretrained, ends_at_head=linear)


def _pick_logits(output: Any) -> Any:
    """Pick the logits from a dict or tuple, which may also hold auxiliary outputs and hidden states."""
    if isinstance(output, Mapping):
        return output.get("logits", next(iter(output.values())))
    return output[0] if isinstance(output, (tuple, list)) else output


def _adapt_head(module: nn.Module, card: ModelCard) -> tuple[str, bool, bool]:
    """Make the module return one logit for each class, replacing its last `Linear` if necessary.

    Return the last layer's name, whether that layer is newly initialised, and whether its output is the logits.
    """
    name, raw, output = _last_layer(module, card)
    old, classes, is_new = module.get_submodule(name), len(card.class_names), False
    same_size = raw is not None and raw.numel() == output.numel() and len(raw) == len(output)
    sigmoid = same_size and raw is not None and torch.allclose(raw.sigmoid().flatten(), output.flatten(), atol=1e-6)
    # Bypass any final activation, such as a ReLU. Standardised targets and a label's logit can have either sign.
    wants_raw = card.task != "single-label" and raw is not None and raw.shape == output.shape
    if (output.numel() // len(output) if sigmoid else output.shape[1:].numel()) != classes or output.ndim > 2:
        if not (name and same_size and isinstance(old, nn.Linear) and raw is not None and raw.ndim == 2):
            cause = f"outputs {tuple(output.shape[1:])}, not {card.outputs_text}, and has no Linear to replace"
            raise DimensionError(f"{card.model_name} {cause}")
        new = nn.Linear(old.in_features, classes)
        if not (is_new := (old.out_features, classes, card.task) != (1, 2, "single-label")):
            LinearHead(new.weight, new.bias).assign(LinearHead.of(old.weight, old.bias).to_two_logits())
        module.set_submodule(name, new)
    if sigmoid or output.ndim == 1 or wants_raw:
        _return_head_output(module, module.get_submodule(name))
    elif is_softmax(output):
        if card.task != "single-label":
            raise InputError(f"{card.model_name} ends in a softmax, which {card.task} cannot use; remove it")
        module.register_forward_hook(lambda _, __, output: output.clamp(min=1e-30).log())
    _, raw, output = _last_layer(module, card)
    if raw is None or raw.shape != output.shape:
        return name, is_new, False
    return name, is_new, card.task != "single-label" or torch.allclose(raw.softmax(-1), output.softmax(-1), atol=1e-6)


def _last_layer(module: nn.Module, card: ModelCard) -> tuple[str, Tensor | None, Tensor]:
    """Find the last layer with weights in a forward pass. Return its name, its output and the module's output."""
    last: list[Any] = ["", None]

    def record(name: str, output: Any) -> None:
        last[:] = name, output.clone() if isinstance(output, Tensor) else None

    with ExitStack() as stack:
        for name, layer in weighted_layers(module).items():
            if name:
                stack.enter_context(layer.register_forward_hook(lambda _, __, y, name=name: record(name, y)))
        output = try_forward(module, noise_images(card.shape), card)
    return last[0], last[1], output


def _return_head_output(module: nn.Module, head: nn.Module) -> None:
    """Make the module return its head's output. This bypasses a final sigmoid, which saturates and can't be undone."""
    kept: list[Tensor] = []

    def keep(_: nn.Module, __: object, output: Tensor) -> None:
        kept[:] = [output.flatten(1).clone()]

    head.register_forward_hook(keep)
    module.register_forward_hook(lambda *_: kept.pop())


def _support_batch_of_one(module: nn.Module, card: ModelCard) -> None:
    """If a batch of one fails, as when `.squeeze()` drops the batch axis, add hooks that duplicate the image."""
    with suppress(InputError):
        if try_forward(module, noise_images(card.shape, 1), card).shape == (1, len(card.class_names)):
            return
    doubled: list[bool] = []

    def double(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        doubled[:] = [bool(inputs[0].shape[0] == 1)]
        return torch.cat([inputs[0]] * 2) if doubled[0] else inputs[0]

    module.register_forward_pre_hook(double)
    module.register_forward_hook(lambda _, __, output: output[:1] if doubled.pop() else output)


def _load_weights(module: nn.Module, weights: Pretrained, head: str, card: ModelCard) -> str | None:
    """Load `weights`, mapping the head's rows to the card's classes. Return a note, unless the head matched exactly."""
    current, saved = module.state_dict(), dict(weights.tensors)
    head_keys = [key for key in current if key.rpartition(".")[0] == head]
    old_classes = weights.card.names_for(card.task) if weights.card else ()
    fits = all(key in saved and saved[key].shape == current[key].shape for key in head_keys)
    fits = fits and (weights.card is None or old_classes == card.class_names)
    overrides, kernel, bias = {} if fits else {key: current[key] for key in head_keys}, f"{head}.weight", f"{head}.bias"
    is_dense = kernel in saved and bias in current and current[kernel].ndim == 2
    if overrides and is_dense and saved[kernel].shape[1:] == current[kernel].shape[1:]:
        old = LinearHead.of(saved[kernel], saved.get(bias))
        binary = (len(old.bias), len(card.class_names), card.task) == (1, 2, "single-label") and not weights.card
        if rows := old.to_two_logits() if binary else old.for_classes(old_classes, card.class_names):
            overrides, fits = {kernel: rows.weight, bias: rows.bias}, binary
    try:
        module.load_state_dict(saved | overrides)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:300]
        raise InputError(f"{weights.name} does not fit {card.model_name}: {cause}") from None
    return None if fits else describe_head(old_classes, card)
