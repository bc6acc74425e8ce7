"""`tf.GradientTape`, implemented with autograd, which is disabled outside a tape."""

from collections.abc import Sequence
from contextlib import ExitStack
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
from treadle.compat.torch_internals import base_of, next_sequence_nr, sequence_nr
from treadle.errors import InputError, UnsupportedError

_OPEN_TAPES: ContextVar[tuple["GradientTape", ...]] = ContextVar("open tapes", default=())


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
        self._retain_graph = persistent
        """Whether `gradient` must keep the autograd graph: this tape is persistent, or was nested with another."""
        self._first_sequence_nr: int | None = None
        self._used = False

    def __enter__(self) -> "GradientTape":
        others, self._exit = _OPEN_TAPES.get(), ExitStack()
        for tape in (*others, self) if others else ():
            tape._retain_graph = True
        if self._first_sequence_nr is None:
            self._first_sequence_nr = next_sequence_nr()
        self._exit.callback(_OPEN_TAPES.reset, _OPEN_TAPES.set((*others, self)))
        self._exit.enter_context(torch.enable_grad())
        if self._retain_graph:
            self._exit.enter_context(saved_tensors_hooks(_pack_saved_tensor, lambda tensor: tensor))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def watch(self, tensor: Any) -> None:
        for leaf in map(_as_tensor, tree.flatten(tensor)):
            self._watched.append(leaf.requires_grad_() if leaf.is_floating_point() else leaf)

    def stop_recording(self) -> torch.no_grad:
        return torch.no_grad()

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: Any = "none"
    ) -> Any:
        """Return the gradients of the sum of `target`, structured like `sources`, with None for unconnected ones."""
        if self._used and not self._persistent:
            raise RuntimeError("a GradientTape gives one set of gradients, unless it has persistent=True")
        self._used = True
        leaves = tree.flatten(sources)
        watched = [_as_tensor(source) if self._is_watched(source) else None for source in leaves]
        targets = [convert(leaf) for leaf in tree.flatten(target)]
        self._check_no_earlier_tape(targets, watched)
        # If another tape is still open, it may differentiate these gradients, so they need a graph too.
        recording = torch.is_grad_enabled() and any(tape._retain_graph for tape in _OPEN_TAPES.get())
        grad_outputs = None if output_gradients is None else tree.flatten(output_gradients)
        grads = differentiate(targets, watched, grad_outputs, retain_graph=self._retain_graph, create_graph=recording)
        if UnconnectedGradients(unconnected_gradients) is UnconnectedGradients.ZERO:
            grads = [torch.zeros_like(_as_tensor(x)) if g is None else g for x, g in zip(leaves, grads, strict=True)]
        return tree.pack_sequence_as(sources, grads)

    def _is_watched(self, source: Any) -> bool:
        tensor = _as_tensor(source)
        if isinstance(source, keras.Variable) and source.trainable and self._watches_variables:
            return True
        return not tensor.is_leaf or any(tensor is watched for watched in self._watched)

    def _check_no_earlier_tape(self, targets: Sequence[Tensor], sources: Sequence[Tensor | None]) -> None:
        """Raise if a gradient would flow through an earlier tape's results, which TensorFlow treats as constants."""
        source_nodes = {get_gradient_edge(x).node for x in sources if x is not None and x.requires_grad}
        stack: list[tuple[Any, bool]] = [(target.grad_fn, False) for target in targets]
        seen = set()
        while stack:
            node, earlier = item = stack.pop()
            if node is None or item in seen:
                continue
            seen.add(item)
            if earlier and node in source_nodes:
                raise UnsupportedError(
                    "the target depends on its sources through a tensor that an earlier tape recorded; "
                    "pass that tensor through tf.stop_gradient"
                )
            earlier = earlier or sequence_nr(node) < (self._first_sequence_nr or 0)
            stack += [(parent, earlier) for parent, _ in node.next_functions]


def differentiate(
    targets: Sequence[Tensor], sources: Sequence[Any], grad_outputs: Any, retain_graph: bool, create_graph: bool
) -> list[Tensor | None]:
    """Like `autograd.grad`, but a source may also be a Keras variable, or None, whose gradient is None."""
    inputs = [None if source is None else _as_tensor(source) for source in sources]
    live = {index: x for index, x in enumerate(inputs) if x is not None and x.requires_grad}
    pairs = [
        (y, torch.ones_like(y) if grad is None else convert(grad, y.dtype))
        for y, grad in zip(targets, grad_outputs or [None] * len(targets), strict=True)
        if y.requires_grad
    ]
    if not (pairs and live):
        return [None] * len(inputs)
    outputs, weights = zip(*pairs, strict=True)
    retain = retain_graph or create_graph
    grads = torch.autograd.grad(outputs, list(live.values()), weights, retain, create_graph, allow_unused=True)
    return list(map(dict(zip(live, grads, strict=True)).get, range(len(inputs))))


def _as_tensor(source: Any) -> Tensor:
    if not isinstance(source, (Tensor, keras.Variable)):
        raise InputError(f"a gradient's source must be a tensor or a variable; found {type(source).__name__}")
    return source._value if isinstance(source, keras.Variable) else source


def _pack_saved_tensor(tensor: Tensor) -> Tensor:
    """Copy a weight that autograd saves, because an optimizer may update it in place between two `gradient` calls."""
    return tensor.detach().clone() if isinstance(base_of(tensor), torch.nn.Parameter) else tensor.detach()
