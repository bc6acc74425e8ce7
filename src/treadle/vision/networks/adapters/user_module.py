"""A user's own torch module, as people write them: it is made to take pixels, and to give a logit for each class."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import DimensionError, InputError
from treadle.vision.job import Job
from treadle.vision.networks import factories
from treadle.vision.networks.adapters.torch_model import TorchNetwork, inferring, take_pixels, trial, weighted_layers
from treadle.vision.networks.card import Card
from treadle.vision.networks.input_format import Habits, first_input
from treadle.vision.networks.network import Linear, are_probabilities, head_note, probe
from treadle.vision.networks.pretrained.weights import Pretrained


def from_module(
    job: Job, module: nn.Module, name: str, weights: Pretrained | None, *, pretrained: bool
) -> TorchNetwork:
    if job.recipe.norm_layer:
        raise InputError(f"norm-layer is for Keras models, and {name} is a torch module; leave it out")
    habits, notes = weights.habits if weights else None, list[str]()
    if habits is None and isinstance(config := getattr(module, "pretrained_cfg", None), Mapping):
        habits = Habits.of_timm(config)
    first = next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if habits is None or (first and habits.channels not in (None, first)):
        habits = Habits(habits.size if habits else None, first)
    if not (job.recipe.states_normalisation or (weights and weights.card)):
        height, width, channels = Card.for_job(job, name, habits).shape

        def received(value: float) -> Tensor | None:
            layers = [layer for layer in weighted_layers(module).values() if not list(layer.children())]
            with inferring(module):
                return first_input(layers, lambda: module(torch.full((2, channels, height, width), float(value))))

        habits, notes = habits.with_own_normalisation(received)
    return adapted(module, Card.for_job(job, name, habits), weights, notes, pretrained=pretrained)


def rebuild(weights: Pretrained, path: Path, *, trust: bool) -> tuple[nn.Module, Card]:
    """Return a new module of the kind that a run's model.safetensors is of."""
    if (card := weights.card) is None:
        raise InputError(f"{path} was not written by treadle, so its model and classes are unknown")
    factories.check_trusted(card, path, trust=trust)
    return factories.call(card.model_name, card.model_args, len(card.class_names), card.shape), card


def adapted(
    module: nn.Module, card: Card, weights: Pretrained | None, notes: list[str], *, pretrained: bool
) -> TorchNetwork:
    if not list(module.parameters()):
        raise InputError(f"{card.model_name} has no weights to train")
    module.float().register_forward_hook(lambda _, __, output: _first_tensor(output))
    hook = take_pixels(module, card)
    try:
        trial(module, probe(card.shape), card)
    except InputError:  # `x.view(len(x), -1)` needs torch's default layout.
        hook.remove()
        take_pixels(module, card, contiguous=True)
    name, fresh, linear = _fit_head(module, card)
    _pair_lone_images(module, card)
    note = head_note((), card.class_names) if fresh else None
    if weights is not None:
        note = _load(module, weights, name, card)
    return TorchNetwork(module, card, name, [*notes, *filter(None, [note])], pretrained=pretrained, linear=linear)


def _first_tensor(output: Any) -> Any:
    """Auxiliary heads and hidden states come after the logits."""
    if isinstance(output, Mapping):
        return output.get("logits", next(iter(output.values())))
    return output[0] if isinstance(output, (tuple, list)) else output


def _fit_head(module: nn.Module, card: Card) -> tuple[str, bool, bool]:
    """See that the module gives a logit for each class.

    Return its last layer, whether that is new, and whether the logits are that layer's output.
    """
    name, raw, output = _last_layer(module, card)
    old, classes, fresh = module.get_submodule(name), len(card.class_names), False
    alike = raw is not None and raw.numel() == output.numel() and len(raw) == len(output)
    sigmoid = alike and raw is not None and torch.allclose(raw.sigmoid().flatten(), output.flatten(), atol=1e-6)
    if (output.numel() // len(output) if sigmoid else output.shape[1:].numel()) != classes or output.ndim > 2:
        if not (name and alike and isinstance(old, nn.Linear) and raw is not None and raw.ndim == 2):
            raise DimensionError(
                f"{card.model_name} gives {tuple(output.shape[1:])} for {classes} classes, and has no Linear to replace"
            )
        new = nn.Linear(old.in_features, classes)
        if not (fresh := (old.out_features, classes) != (1, 2)):
            Linear(new.weight, new.bias).assign(Linear.of(old.weight, old.bias).for_two_classes())
        module.set_submodule(name, new)
    if sigmoid or output.ndim == 1:
        _end_at(module, module.get_submodule(name))
    elif are_probabilities(output):
        module.register_forward_hook(lambda _, __, output: output.clamp(min=1e-30).log())
    _, raw, output = _last_layer(module, card)
    same = raw is not None and raw.shape == output.shape
    return name, fresh, same and raw is not None and torch.allclose(raw.softmax(-1), output.softmax(-1), atol=1e-6)


def _last_layer(module: nn.Module, card: Card) -> tuple[str, Tensor | None, Tensor]:
    """Return the name of the layer with weights that runs last, its output, and the module's."""
    last: list[Any] = ["", None]

    def note(name: str, output: Any) -> None:
        last[:] = name, output.clone() if isinstance(output, Tensor) else None

    with ExitStack() as stack:
        for name, layer in weighted_layers(module).items():
            if name:
                stack.enter_context(layer.register_forward_hook(lambda _, __, y, name=name: note(name, y)))
        output = trial(module, probe(card.shape), card)
    return last[0], last[1], output


def _end_at(module: nn.Module, head: nn.Module) -> None:
    """Have the module return its head's output. The inverse of a sigmoid would lose large logits."""
    kept: list[Tensor] = []

    def keep(_: nn.Module, __: object, output: Tensor) -> None:
        kept[:] = [output.flatten(1).clone()]

    head.register_forward_hook(keep)
    module.register_forward_hook(lambda *_: kept.pop())


def _pair_lone_images(module: nn.Module, card: Card) -> None:
    """A bare `.squeeze()` drops the batch axis of a lone image, so such a module is given the image twice."""
    try:
        if trial(module, probe(card.shape, 1), card).shape == (1, len(card.class_names)):
            return
    except InputError:
        pass
    lone: list[bool] = []

    def double(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        lone[:] = [bool(inputs[0].shape[0] == 1)]
        return torch.cat([inputs[0]] * 2) if lone[0] else inputs[0]

    module.register_forward_pre_hook(double)
    module.register_forward_hook(lambda _, __, output: output[:1] if lone.pop() else output)


def _load(module: nn.Module, weights: Pretrained, head: str, card: Card) -> str | None:
    """Load all but the head's rows for other classes. Return a note, unless the head was loaded whole."""
    own, given = module.state_dict(), dict(weights.tensors)
    heads = [key for key in own if key.rpartition(".")[0] == head]
    earlier = weights.card.class_names if weights.card else ()
    fits = all(key in given and given[key].shape == own[key].shape for key in heads)
    fits = fits and earlier in ((), card.class_names)
    new, kernel, bias = {} if fits else {key: own[key] for key in heads}, f"{head}.weight", f"{head}.bias"
    if (
        new
        and kernel in given
        and bias in own
        and given[kernel].shape[1:] == own[kernel].shape[1:]
        and own[kernel].ndim == 2
    ):
        old = Linear.of(given[kernel], given.get(bias))
        binary = (len(old.bias), len(card.class_names)) == (1, 2)
        if rows := old.for_two_classes() if binary else old.carried_over(earlier, card.class_names):
            new, fits = {kernel: rows.weight, bias: rows.bias}, binary
    try:
        module.load_state_dict(given | new)
    except RuntimeError as error:
        raise InputError(
            f"{weights.name} does not fit {card.model_name}: {str(error).splitlines()[1].strip()[:300]}"
        ) from None
    return None if fits else head_note(earlier, card.class_names)
