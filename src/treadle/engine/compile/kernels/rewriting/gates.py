"""Fuses squeeze-and-excitation blocks and global average pooling, which work with one value per image and channel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import operators
from treadle.engine.compile.kernels.rewriting import nodes
from treadle.engine.compile.kernels.rewriting.nodes import add_call, arguments, fake, is_images, replace

aten = torch.ops.aten


def _is_native_images(node: Any) -> bool:
    return is_images(node) and nodes.is_channels_last(fake(node)) and nodes.is_native(fake(node)) and _pixels(node) > 1


def _pixels(node: fx.Node) -> int:
    return fake(node).shape[2:].numel()


def _is_gate_for(gate: Any, images: fx.Node) -> bool:
    return is_images(gate, fake(images).dtype) and fake(gate).shape == (*fake(images).shape[:2], 1, 1)


def _gated(node: Any) -> tuple[fx.Node, fx.Node] | None:
    """Return (images, gate) if the node multiplies images by a tensor of shape [N, C, 1, 1]."""
    pairs = (node.args, node.args[::-1]) if _is_native_images(node) and node.target is aten.mul.Tensor else ()
    return next(((x, gate) for x, gate in pairs if _is_native_images(x) and _is_gate_for(gate, x)), None)


def _as_read(image: fx.Node) -> tuple[Any, ...]:
    """Return (x, scale, shift, activation), with which a native operator reads the image."""
    if image.target is operators.scale_shift_add and (args := arguments(image))["other"] is None:
        return args["x"], args["scale"], args["shift"], args["activation"]
    return image, None, None, 0


def _fuse_pixel_sums(node: Any) -> None:
    args = arguments(node)
    x = args["self"]
    if not _is_native_images(x) or sorted(axis % 4 for axis in args["dim"] or ()) != [2, 3] or args["dtype"]:
        return
    factors = x.args if x.target is aten.mul.Tensor and len(x.users) == 1 else ()
    other = None
    if factors and all(
        _is_native_images(f) and fake(f).shape == fake(x).shape and fake(f).dtype == fake(x).dtype for f in factors
    ):
        other, x = sorted(factors, key=lambda factor: _as_read(factor)[1] is not None)
    multiplier = 1 / _pixels(x) if node.target is aten.mean.dim else 1.0
    sums = add_call(operators.pixel_sums, *_as_read(x), other, multiplier)
    replace(node, add_call(aten.view.default, sums, list(fake(node).shape)))


def _fuse_gate_backward(node: fx.Node) -> None:
    """Fuse `gradient * gate + pooled_gradient / pixels` into `finish_gradient`."""
    args = arguments(node)
    total = args["grad_output"]
    is_sum = total.target is aten.add.Tensor and arguments(total)["alpha"] == 1 and len(total.users) == 1
    for product, spread in (total.args[:2], total.args[1::-1]) if is_sum else ():
        if (gated := _gated(product)) and (offset := _before_spreading(spread)) and _is_gate_for(offset, total):
            offset = add_call(aten.div.Scalar, offset, spread.args[1])
            node.args = tuple((args | {"grad_output": gated[0], "gate": gated[1], "offset": offset}).values())
            return


def _before_spreading(node: Any) -> Any:
    """Return `x` if the node is `x.expand(...) / number`, as in the gradient of a mean."""
    is_division = isinstance(node, fx.Node) and node.target is aten.div.Scalar
    return node.args[0].args[0] if is_division and node.args[0].target is aten.expand.default else None


def _fuse_gate(node: fx.Node) -> None:
    if node.users and (gated := _gated(node)):
        replace(node, add_call(operators.apply_gate, *_as_read(gated[0]), gated[1]))


GATE_FUSIONS: list[tuple[Any, Callable[[fx.Node], None]]] = [
    (aten.mean.dim, _fuse_pixel_sums),
    (aten.sum.dim_IntList, _fuse_pixel_sums),
    (operators.finish_gradient, _fuse_gate_backward),
    (aten.mul.Tensor, _fuse_gate),
]
