"""Differentiates a pass, without running the weights' gradient hooks or changing their `.grad`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from treadle.engine.core import suspended_grad_hooks
from treadle.engine.means import SafeDivide


def differentiate(
    outputs: Sequence[Tensor],
    grad_outputs: Sequence[Tensor] | None,
    sources: Sequence[Tensor],
    weights: Iterable[Tensor],
    sinks: Mapping[int, Callable[[Tensor], None]],
) -> Sequence[Tensor | None]:
    """Return the gradient of each source, or None if it is unused. `weights` are all of the model's.

    The hooks are left for `Updater`, which runs them once, on the gradient of the whole update.
    A leaf whose index is in `sinks` has its gradient passed there as soon as it is ready, and not returned.
    """
    weights = list(weights)
    with suspended_grad_hooks(weights), ExitStack() as hooks:
        if type(outputs[0]) is not Tensor or not _has_python_backward(outputs):  # A trace's tensors are a subclass.
            for index, sink in sinks.items():
                hooks.enter_context(sources[index].register_hook(partial(_divert, sink)))
            found = torch.autograd.grad(outputs, sources, grad_outputs, allow_unused=True)
            return [None if index in sinks else gradient for index, gradient in enumerate(found)]
        for index, sink in sinks.items():
            hooks.enter_context(sources[index].register_post_accumulate_grad_hook(partial(_divert_grad, sink)))
        # A backward in Python may write to `.grad` itself, as reentrant checkpoints and reversible layers do.
        before = [(leaf, leaf.grad) for leaf in (*weights, *sources) if leaf.is_leaf]
        try:
            for leaf, _ in before:
                leaf.grad = None
            for source in sources:
                source.retain_grad()
            torch.autograd.backward(outputs, grad_outputs)
            return [source.grad for source in sources]
        finally:
            for leaf, gradient in before:
                leaf.grad = gradient


def _divert(sink: Callable[[Tensor], None], gradient: Tensor | None) -> Tensor | None:
    """Return a stand-in without memory, since autograd keeps whatever a hook returns until the pass ends."""
    if gradient is None:
        return None
    sink(gradient)
    return gradient if gradient.is_sparse else gradient.new_zeros(()).expand(gradient.shape)


def _divert_grad(sink: Callable[[Tensor], None], leaf: Tensor) -> None:
    gradient, leaf.grad = leaf.grad, None
    if gradient is not None:
        sink(gradient)


def _has_python_backward(outputs: Iterable[Tensor]) -> bool:
    pending = [output.grad_fn for output in outputs]
    seen = {None, *pending}
    while pending:
        if (node := pending.pop()) is None:
            continue
        if isinstance(node, BackwardCFunction) and type(node).__name__ != f"{SafeDivide.__name__}Backward":
            return True
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return False
