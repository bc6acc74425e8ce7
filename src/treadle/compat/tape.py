"""`tf.GradientTape`, over autograd. Outside a tape, autograd is off."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any

import keras
import torch
from keras import tree
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from treadle.compat.names import export
from treadle.compat.tensors import convert
from treadle.errors import InputError, UnsupportedError

_OPEN: ContextVar[tuple["GradientTape", ...]] = ContextVar("open tapes", default=())


@export("tf.UnconnectedGradients")
class UnconnectedGradients(Enum):
    NONE = "none"
    ZERO = "zero"


@export("tf.GradientTape")
class GradientTape:
    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._persistent = persistent
        self._watches_variables = watch_accessed_variables
        self._watched: list[Tensor] = []
        self._shared = persistent
        """Whether the record may be read again after `gradient`, by this tape or by one that was open with it."""
        self._start: int | None = None
        self._used = False

    def __enter__(self) -> "GradientTape":
        others, self._exit = _OPEN.get(), ExitStack()
        for tape in (*others, self) if others else ():
            tape._shared = True
        if self._start is None:
            self._start = torch._C._autograd._get_sequence_nr()
        self._exit.callback(_OPEN.reset, _OPEN.set((*others, self)))
        self._exit.enter_context(torch.enable_grad())
        if self._shared:
            self._exit.enter_context(saved_tensors_hooks(_kept, lambda tensor: tensor))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def watch(self, tensor: Any) -> None:
        for leaf in map(_stored, tree.flatten(tensor)):
            self._watched.append(leaf.requires_grad_() if leaf.is_floating_point() else leaf)

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        with torch.no_grad():
            yield

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: Any = "none"
    ) -> Any:
        """Return the gradient of the sum of `target` in the nest of `sources`, with None where there is none."""
        if self._used and not self._persistent:
            raise RuntimeError("a GradientTape gives one set of gradients, unless it has persistent=True")
        self._used = True
        given = tree.flatten(sources)
        wanted = [_stored(source) if self._sees(source) else None for source in given]
        targets = [convert(leaf) for leaf in tree.flatten(target)]
        self._check_recorded(targets, wanted)
        # Gradients are recorded in their turn for the tapes that are still open.
        recording = torch.is_grad_enabled() and any(tape._shared for tape in _OPEN.get())
        seeds = None if output_gradients is None else tree.flatten(output_gradients)
        found = differentiate(targets, wanted, seeds, keep=self._shared, record=recording)
        if UnconnectedGradients(unconnected_gradients) is UnconnectedGradients.ZERO:
            found = [torch.zeros_like(_stored(x)) if g is None else g for x, g in zip(given, found, strict=True)]
        return tree.pack_sequence_as(sources, found)

    def _sees(self, source: Any) -> bool:
        tensor = _stored(source)
        if isinstance(source, keras.Variable) and source.trainable and self._watches_variables:
            return True
        return not tensor.is_leaf or any(tensor is watched for watched in self._watched)

    def _check_recorded(self, targets: Sequence[Tensor], sources: Sequence[Tensor | None]) -> None:
        """To TensorFlow, what was computed before the tape began is a constant. Autograd cannot be told so."""
        ends = {get_gradient_edge(x).node for x in sources if x is not None and x.requires_grad}
        waiting: list[tuple[Any, bool]] = [(target.grad_fn, False) for target in targets]
        seen = set()
        while waiting:
            node, earlier = place = waiting.pop()
            if node is None or place in seen:
                continue
            seen.add(place)
            if earlier and node in ends:
                raise UnsupportedError(
                    "the target depends on its sources through a tensor that an earlier tape recorded; "
                    "pass that tensor through tf.stop_gradient"
                )
            earlier = earlier or node._sequence_nr() < (self._start or 0)
            waiting += [(inner, earlier) for inner, _ in node.next_functions]


def differentiate(
    targets: Sequence[Tensor], sources: Sequence[Any], seeds: Any = None, *, keep: bool, record: bool = False
) -> list[Tensor | None]:
    """A source is a tensor, a variable or None."""
    inputs = [None if source is None else _stored(source) for source in sources]
    live = {place: x for place, x in enumerate(inputs) if x is not None and x.requires_grad}
    pairs = [
        (y, torch.ones_like(y) if seed is None else convert(seed, y.dtype))
        for y, seed in zip(targets, seeds or [None] * len(targets), strict=True)
        if y.requires_grad
    ]
    if not (pairs and live):
        return [None] * len(inputs)
    outputs, weights = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, list(live.values()), weights, keep or record, record, allow_unused=True)
    return list(map(dict(zip(live, found, strict=True)).get, range(len(inputs))))


def _stored(source: Any) -> Tensor:
    if not isinstance(source, (Tensor, keras.Variable)):
        raise InputError(f"a gradient's source must be a tensor or a variable; found {type(source).__name__}")
    return source._value if isinstance(source, keras.Variable) else source


def _kept(tensor: Tensor) -> Tensor:
    """An optimizer may change a weight in place between two readings of the record."""
    owner = tensor if tensor._base is None else tensor._base
    return tensor.detach().clone() if isinstance(owner, torch.nn.Parameter) else tensor.detach()
