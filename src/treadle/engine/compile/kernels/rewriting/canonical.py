"""Brings the forms that Keras and ONNX models take to those of torch modules, which the fusions match."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels.rewriting import nodes
from treadle.engine.compile.kernels.rewriting.nodes import (
    Permuted,
    add_call,
    arguments,
    fake,
    is_images,
    replace,
    replace_if_alike,
)

aten = torch.ops.aten

_TO_NCHW = (0, 3, 1, 2)
_ELEMENTWISE = aten.mul.Tensor, aten.add.Tensor, aten.div.Scalar, aten.expand.default
_REDUCTIONS = aten.mean.dim, aten.sum.dim_IntList


def _undetached(node: Any) -> Any:
    return _undetached(node.args[0]) if getattr(node, "target", None) is aten.detach.default else node


def _other_factor(product: Any, factor: fx.Node) -> Any:
    """Return `y` if the product is `y * factor`."""
    factors = [*map(_undetached, product.args)] if getattr(product, "target", None) is aten.mul.Tensor else []
    return factors[1 - factors.index(factor)] if factor in factors else None


def _drop_needless_view(node: Any) -> None:
    if is_images(node) and fake(node).shape == fake(node.args[0]).shape:
        replace_if_alike(node, node.args[0])


def _silu(node: Any) -> None:
    """ONNX spells SiLU as `x * sigmoid(x)`."""
    for x, gate in (node.args, node.args[::-1]) if is_images(node) else ():
        if getattr(gate, "target", None) is aten.sigmoid.default and gate.args[0] is x:
            replace(node, add_call(aten.silu.default, x))
            return


def _silu_backward(node: Any) -> None:
    """Match `grad * sigmoid(x) + sigmoid_backward(grad * x, sigmoid(x))`."""
    for direct, indirect in (node.args[:2], node.args[1::-1]) if nodes.is_residual_add(node) else ():
        gate = _undetached(indirect.args[1]) if indirect.target is aten.sigmoid_backward.default else None
        if gate and gate.target is aten.sigmoid.default and (grad := _other_factor(direct, gate)):
            x = _undetached(gate.args[0])
            if _other_factor(indirect.args[0], x) is grad and nodes.same_shape_images(grad, x):
                replace_if_alike(node, add_call(aten.silu_backward.default, grad, x))
                return


def _is_nhwc(node: Any) -> bool:
    return is_images(node) and not nodes.is_channels_last(fake(node)) and nodes.is_native_in(node, _TO_NCHW)


def _as_nchw(node: Any) -> Any:
    """Return an [N, H, W, C] tensor as [N, C, H, W], with the products and sums that lead to it in that order too."""
    if not isinstance(node, fx.Node):
        return node
    view = Permuted(node, _TO_NCHW).source()
    source: Any = view.node
    if view.axes != _TO_NCHW or source.target not in _ELEMENTWISE or not all(map(is_images, source.all_input_nodes)):
        return view.to_node()
    with source.graph.inserting_before(source):
        operands = [[x[axis] for axis in _TO_NCHW] if isinstance(x, list) else _as_nchw(x) for x in source.args]
        new = add_call(source.target, *operands, **source.kwargs)
        if fake(restored := Permuted(new, nodes.inverse(_TO_NCHW)).to_node()).stride() == fake(source).stride():
            source.replace_all_uses_with(restored)
    return new


def _permute_first(node: Any) -> None:
    """Move a permutation to NCHW up past Keras's `Multiply` and its gradient."""
    if _is_nhwc(node.args[0]) and tuple(node.args[1]) == _TO_NCHW:
        replace_if_alike(node, _as_nchw(node.args[0]))


def _pool_in_nchw(node: Any) -> None:
    args = arguments(node)
    if _is_nhwc(args["self"]) and sorted(axis % 4 for axis in args["dim"] or ()) == [1, 2] and not args["dtype"]:
        pooled = add_call(node.target, _as_nchw(args["self"]), [2, 3])
        replace(node, add_call(aten.view.default, pooled, list(fake(node).shape)))


ACTIVATION_FORMS: list[tuple[Any, Callable[[fx.Node], None]]] = [
    (aten.view.default, _drop_needless_view),
    (aten.add.Tensor, _silu_backward),
    (aten.mul.Tensor, _silu),
]
NCHW_FORMS: list[tuple[Any, Callable[[fx.Node], None]]] = [
    *((target, _pool_in_nchw) for target in _REDUCTIONS),
    (aten.permute.default, _permute_first),
]
