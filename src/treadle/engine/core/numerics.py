"""Floating-point checks that name the layer where a NaN or an infinity begins."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from treadle.engine.core.tensors import stored_values, tensors_in


class NumericsChecks:
    """Checks that each layer's output is finite and, with `backward`, the gradients of its operations too."""

    def __init__(self, *, backward: bool) -> None:
        self._backward = backward
        self._module_stack = [("the model", True)]

    def after(self, layer: str, values: Any) -> None:
        """Raise unless `layer`'s output is finite. With `backward`, also hook its autograd nodes to check gradients."""
        _raise_unless_finite(values, f"in {layer}")
        self._label_grad_nodes(layer, values)

    @contextmanager
    def on_modules(self, modules: Mapping[nn.Module, str]) -> Iterator[None]:
        """Check each call of these named modules in the block."""
        with ExitStack() as stack:
            for module, name in modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        self._label_grad_nodes(self._module_stack[-1][0], inputs)
        # Check only the first input: the others are often attention masks, which hold infinities on purpose.
        self._module_stack.append((name, _describe_non_finite(_floats(inputs)[:1]) is None))

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        name, finite_input = self._module_stack.pop()
        self.after(name if finite_input else f"{self._module_stack[-1][0]}, before {name}", output)

    def _label_grad_nodes(self, layer: str, values: Any) -> None:
        """Hook each autograd node behind `values` that has no hook yet, to blame `layer` for a non-finite gradient."""
        nodes = [tensor.grad_fn for tensor in _floats(values)] if self._backward else []
        while nodes:
            node: Any = nodes.pop()
            # Skip AccumulateGrad nodes, which have no inputs: they belong to weights, and outlive the pass.
            if node is not None and node.next_functions and "layer" not in node.metadata:
                node.metadata["layer"] = layer
                node.register_hook(lambda gradients, _: _raise_unless_finite(gradients, f"in the gradient of {layer}"))
                nodes += [earlier for earlier, _ in node.next_functions]


def check_state(old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> None:
    """Raise if a new buffer is not finite once cast to the old one's dtype, except where the old one wasn't either."""
    for name, value in new.items():
        stored = value.to(old[name].dtype)
        if stored.shape == old[name].shape and not stored.is_sparse:
            stored = stored[old[name].isfinite()]
        _raise_unless_finite(stored, f"in the new value of {name}")


def _floats(values: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if tensor.is_floating_point()]


def _describe_non_finite(tensors: list[Tensor]) -> str | None:
    for tensor in map(Tensor.detach, tensors):
        if not stored_values(tensor).isfinite().all():
            dtype = str(tensor.dtype).removeprefix("torch.")
            return "a NaN" if tensor.isnan().any() else f"an infinity ({dtype} overflow, or a division by zero)"
    return None


def _raise_unless_finite(values: Any, where: str) -> None:
    if problem := _describe_non_finite(_floats(values)):
        raise FloatingPointError(f"{problem} began {where}")
