"""Fuses casts, padding, batch norm, ReLU and residual additions into the adjacent native (C++) `operators`.

Each fusion saves a pass over memory. A ReLU that only native operators read is never stored, even for the backward
pass. Fusing changes when a tensor is read, so the graph must not write to any image in place.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import batch_norm, nodes, operators
from treadle.engine.compile.kernels.nodes import IDENTITY, Permuted, arguments, fake, inverse, is_images, replace

aten = torch.ops.aten

_INPUT_GRADIENTS = operators.conv2d_backward_input, operators.max_pool2d_backward
_EPILOGUE = "residual_grad", "relu_input", "bn_input"  # Arguments that each add a fused step to them, in order.


def _set_arguments(node: Any, **changes: Any) -> None:
    node.args = tuple((arguments(node) | changes).values())


def _producer(view: Permuted, *targets: Any) -> Any:
    """If `view.node` is `call[0]` for a call to one of `targets`, return `call`. Otherwise return None."""
    first = view.node.target is operator.getitem and view.node.args[1] == 0
    call: Any = view.node.args[0] if first else None
    return call if first and call.target in targets else None


def _spatial_padding(pad: Permuted) -> list[int] | None:
    """Return a `constant_pad_nd` node's (top, bottom, left, right), or None if it pads samples or channels too."""
    widths = [*arguments(pad.node)["pad"], *[0] * 8]
    sides = [width for axis in pad.axes for width in widths[6 - 2 * axis : 8 - 2 * axis]]
    return None if any(sides[:4]) else sides[4:]


def _match_bn_relu(image: Permuted) -> tuple[fx.Node, Any, Any]:
    """Return (x, scale, shift) if the image is relu(batch_norm.affine(x, scale, shift)), else (image, None, None)."""
    if image.node.target is aten.relu.default:
        affine = image.operand()
        if affine.node.target is batch_norm.affine and affine.axes == IDENTITY:
            return affine.node.args  # type: ignore[return-value]
    return image.to_node(), None, None


def _before_round_trip(cast: Any) -> Any:
    """If `cast` ends a round trip from float32 to bfloat16 and back, return the original tensor, and else `cast`."""
    half = cast.args[0]
    while half.target is aten.detach.default:  # Under recomputation, saved tensors are detached.
        half = half.args[0]
    is_round_trip = half.target is aten._to_copy.default and is_images(half) and is_images(half.args[0], torch.float32)
    return half.args[0] if is_round_trip else cast


def _fuse_input(node: fx.Node) -> None:
    """Fuse the padding, and the batch norm and ReLU, that come before an operator's `x`."""
    args = arguments(node)
    image, is_pool = Permuted(args["x"]).source(), "pad_value" in args
    if image.node.target is aten.constant_pad_nd.default:
        extra, pad_value = _spatial_padding(image), float(arguments(image.node)["value"])
        compatible = pad_value == args.get("pad_value", 0) or (is_pool and not any(args["padding"]))
        if extra and min(extra) >= 0 and compatible:
            padding = [a + b for a, b in zip(args["padding"], extra, strict=True)]
            _set_arguments(node, padding=padding, **{"pad_value": pad_value} if is_pool else {})
            image = image.operand()
    if fake(args["x"]).shape[1] % operators.LANES:
        _set_arguments(node, x=image.to_node())
    else:
        x, scale, shift = _match_bn_relu(image)
        _set_arguments(node, x=x, scale=scale, shift=shift)


def _drop_weight_casts(node: fx.Node) -> None:
    _set_arguments(node, weight=_before_round_trip(arguments(node)["weight"]))


def _drop_weight_gradient_casts(cast: fx.Node) -> None:
    if is_images(cast, torch.float32) and nodes.is_channels_last(fake(cast)):
        gradient = _before_round_trip(cast)
        if gradient.target is operators.conv2d_backward_weight:
            replace(cast, gradient)


def _fuse_moment_sums(node: Any) -> None:
    x = Permuted(node.args[0]).source()
    if (call := _producer(x, operators.conv2d)) and x.axes == IDENTITY:
        replace(node, nodes.getitem(call, 1))


def _fusable_gradient(node: fx.Node, index: int, *free_steps: str) -> tuple[Any, tuple[int, ...]]:
    """Return (call, axes): the call that computes `node.args[index]`, and the permutation from `node` to its layout.

    `call` is None unless `node` can be fused into it: it must be one of `_INPUT_GRADIENTS`, have no other consumer,
    and have none of the arguments named in `free_steps` set yet.
    """
    if not (is_images(node) and is_images(node.args[index])):
        return None, IDENTITY
    operand = Permuted(node).operand(index)
    call, axes = _producer(operand, *_INPUT_GRADIENTS), inverse(operand.axes)
    free = call and list(nodes.consumers(operand.node)) == [node] and not any(map(arguments(call).get, free_steps))
    return call if free and nodes.is_channels_last(fake(node).permute(axes)) else None, axes


def _replace_with_fused(node: fx.Node, call: fx.Node, axes: tuple[int, ...], **changes: Any) -> None:
    fused = nodes.add_call(call.target, *(arguments(call) | changes).values())
    replace(node, Permuted(nodes.getitem(fused, 0), inverse(axes)).to_node())


def _fuse_padding_backward(node: fx.Node) -> None:
    call, axes = _fusable_gradient(node, 0, *_EPILOGUE)
    if call and (crop := _spatial_padding(Permuted(node, axes))) and max(crop) <= 0:
        padding = [a - b for a, b in zip(arguments(call)["padding"], crop, strict=True)]
        _replace_with_fused(node, call, axes, input_shape=list(fake(node).permute(axes).shape), padding=padding)


def _same_shape_images(a: Any, b: Any) -> bool:
    return is_images(a) and is_images(b) and fake(a).shape == fake(b).shape


def _is_residual_add(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and _same_shape_images(*node.args[:2]) and arguments(node)["alpha"] == 1


def _fuse_residual_grad(node: fx.Node) -> None:
    for index in (1, 0) if _is_residual_add(node) else ():
        call, axes = _fusable_gradient(node, index, *_EPILOGUE)
        if call:
            _replace_with_fused(node, call, axes, residual_grad=Permuted(node, axes).operand(1 - index).to_node())
            return


def _fuse_relu_backward(node: fx.Node) -> None:
    call, axes = _fusable_gradient(node, 0, "relu_input", "bn_input")
    if call and _same_shape_images(*node.args[:2]) and node.args[2] == 0:
        relu_input, scale, shift = _match_bn_relu(Permuted(node, axes).operand(1))
        _replace_with_fused(node, call, axes, relu_input=relu_input, scale=scale, shift=shift)


def _fuse_gradient_sums(node: Any) -> None:
    gradient, (x, mean) = Permuted(node.args[0]).source(), node.args[1:]
    call = _producer(gradient, *_INPUT_GRADIENTS)
    if call and gradient.axes == IDENTITY and not arguments(call)["bn_input"] and x < call and mean < call:
        _set_arguments(call, bn_input=x, bn_mean=mean)
        replace(node, nodes.getitem(call, 1))


def _fuse_remaining_relu(relu: fx.Node) -> None:
    """Replace a ReLU that was not fused away with `scale_shift_add`, since Inductor would store a copy per consumer."""
    if not is_images(relu) or not any(nodes.consumers(relu)):
        return

    def terms(axes: tuple[int, ...]) -> list[Permuted]:
        total = Permuted(relu, axes).operand()
        addends = [total.operand(0), total.operand(1)] if _is_residual_add(total.node) else [total]
        return sorted(addends, key=lambda term: term.node.target is not batch_norm.affine)

    axes = inverse(terms(IDENTITY)[0].axes)
    (first, *rest), out = terms(axes), fake(relu).permute(axes)
    if first.node.target is not batch_norm.affine or out.shape[1] % operators.LANES or not nodes.is_channels_last(out):
        return
    (x, scale, shift), other, other_scale = first.node.args, None, None
    for term in rest:
        if term.node.target is batch_norm.affine and term.axes == IDENTITY:
            other, other_scale, other_shift = term.node.args
            shift = nodes.add_call(aten.add.Tensor, shift, other_shift)
        else:
            other = term.to_node()
    fused = nodes.add_call(operators.scale_shift_add, x, scale, shift, other, other_scale, True)
    replace(relu, Permuted(fused, inverse(axes)).to_node())


FUSIONS: list[tuple[Any, Callable[[fx.Node], None]]] = [
    (operators.conv2d, _fuse_input),
    (operators.conv2d_backward_weight, _fuse_input),
    (operators.max_pool2d, _fuse_input),
    (operators.conv2d, _drop_weight_casts),
    (operators.conv2d_backward_input, _drop_weight_casts),
    (aten._to_copy.default, _drop_weight_gradient_casts),
    (batch_norm.moment_sums, _fuse_moment_sums),
    (aten.constant_pad_nd.default, _fuse_padding_backward),
    (aten.add.Tensor, _fuse_residual_grad),
    (aten.threshold_backward.default, _fuse_relu_backward),
    (batch_norm.gradient_sums, _fuse_gradient_sums),
    (aten.relu.default, _fuse_remaining_relu),
]
"""(operator to match, rewrite). Keep the order: a fused operator applies its steps in this same order."""
