"""Floating-point checks that name the layer where a NaN or an infinity begins."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from treadle.engine.core.torch_internals import pytree


class NumericsChecks:
    """Looks at each layer's output and, if `backward`, at the gradients that its operations return."""

    def __init__(self, *, backward: bool) -> None:
        self._backward = backward
        self._open = [("the model", True)]

    def after(self, layer: str, values: Any) -> None:
        """Check what `layer` has just computed."""
        _raise_unless_finite(values, f"in {layer}")
        self._claim(layer, values)

    @contextmanager
    def on_modules(self, modules: Mapping[nn.Module, str]) -> Iterator[None]:
        """Check each call of these named modules in the block."""
        with ExitStack() as stack:
            for module, name in modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        self._claim(self._open[-1][0], inputs)
        # Later inputs are often masks, which hold infinities on purpose.
        self._open.append((name, _fault(_floats(inputs)[:1]) is None))

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        name, clean = self._open.pop()
        self.after(name if clean else f"{self._open[-1][0]}, before {name}", output)

    def _claim(self, layer: str, values: Any) -> None:
        """Put the layer's name on each autograd node behind `values` that no earlier layer has claimed."""
        nodes = [tensor.grad_fn for tensor in _floats(values)] if self._backward else []
        while nodes:
            node: Any = nodes.pop()
            # A node with nothing behind it belongs to a weight, and outlives the pass.
            if node is not None and node.next_functions and "layer" not in node.metadata:
                node.metadata["layer"] = layer
                node.register_hook(lambda gradients, _: _raise_unless_finite(gradients, f"in the gradient of {layer}"))
                nodes += [earlier for earlier, _ in node.next_functions]


def check_state(old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> None:
    """Check the new state in the type that will store it. An infinity that was there before is on purpose."""
    for name, value in new.items():
        stored = value.to(old[name].dtype)
        if stored.shape == old[name].shape and not stored.is_sparse:
            stored = stored[old[name].isfinite()]
        _raise_unless_finite(stored, f"in the new value of {name}")


def _floats(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _fault(tensors: list[Tensor]) -> str | None:
    for tensor in map(Tensor.detach, tensors):
        if not (tensor._values() if tensor.is_sparse else tensor).isfinite().all():
            dtype = str(tensor.dtype).removeprefix("torch.")
            return "a NaN" if tensor.isnan().any() else f"an infinity ({dtype} overflow, or a division by zero)"
    return None


def _raise_unless_finite(values: Any, where: str) -> None:
    if fault := _fault(_floats(values)):
        raise FloatingPointError(f"{fault} began {where}")
