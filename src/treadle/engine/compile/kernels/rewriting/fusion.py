"""Fuses casts, padding, batch norm, activations and residual additions into the adjacent native (C++) `operators`.

Each fusion saves a pass over memory. An activation that only native operators read is never stored, even for the
backward pass. Fusing changes when a tensor is read, so the graph must not write to any image in place.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from treadle.engine.compile.kernels import batch_norm, operators
from treadle.engine.compile.kernels.operators import Activation
from treadle.engine.compile.kernels.rewriting import nodes
from treadle.engine.compile.kernels.rewriting.nodes import (
    IDENTITY,
    Permuted,
    arguments,
    fake,
    inverse,
    is_images,
    replace,
)

aten = torch.ops.aten

_INPUT_GRADIENTS = operators.conv2d_backward_input, operators.max_pool2d_backward, operators.finish_gradient
_EPILOGUE = "residual_grad", "activation_input", "bn_input"  # Arguments that each add a fused step to them, in order.
# For each operator, its activation, and the values that its other arguments must have.
_ACTIVATIONS: dict[Any, tuple[Activation, dict[str, int]]] = {
    aten.relu.default: (Activation.RELU, {}),
    aten.hardtanh.default: (Activation.RELU6, {"min_val": 0, "max_val": 6}),
    aten.silu.default: (Activation.SILU, {}),
    aten.hardswish.default: (Activation.HARD_SWISH, {}),
}
_DERIVATIVES: dict[Any, tuple[Activation, dict[str, int]]] = {
    aten.threshold_backward.default: (Activation.RELU, {"threshold": 0}),
    aten.hardtanh_backward.default: (Activation.RELU6, {"min_val": 0, "max_val": 6}),
    aten.silu_backward.default: (Activation.SILU, {}),
    aten.hardswish_backward.default: (Activation.HARD_SWISH, {}),
}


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


def _activation_of(node: fx.Node, table: dict[Any, tuple[Activation, dict[str, int]]]) -> int:
    activation, required = table.get(node.target, (Activation.IDENTITY, {}))
    return int(activation if all(arguments(node)[name] == value for name, value in required.items()) else 0)


def _match_norm(image: Permuted) -> tuple[Any, ...] | None:
    """Return (x, scale, shift) if the image is `batch_norm.affine` of those."""
    return image.node.args if image.node.target is batch_norm.affine and image.axes == IDENTITY else None


def _match_activated_norm(image: Permuted) -> tuple[Any, ...] | None:
    """Return (x, scale, shift, activation) if the image is activation(batch_norm.affine(x, scale, shift))."""
    activation = _activation_of(image.node, _ACTIVATIONS)
    return (*norm, activation) if activation and (norm := _match_norm(image.operand())) else None


def _before_round_trip(cast: Any) -> Any:
    """If `cast` ends a round trip from float32 to bfloat16 and back, return the original tensor, and else `cast`."""
    if cast.target is not aten._to_copy.default:
        return cast
    half = cast.args[0]
    while half.target is aten.detach.default:  # Under recomputation, saved tensors are detached.
        half = half.args[0]
    is_round_trip = (
        half.target is aten._to_copy.default
        and is_images(half, torch.bfloat16)
        and is_images(half.args[0], torch.float32)
    )
    return half.args[0] if is_round_trip else cast


def _fuse_input(node: fx.Node) -> None:
    """Fuse the padding, and the batch norm and activation, that come before an operator's `x`."""
    args = arguments(node)
    image, is_pool = Permuted(args["x"]).source(), "pad_value" in args
    if image.node.target is aten.constant_pad_nd.default:
        extra, pad_value = _spatial_padding(image), float(arguments(image.node)["value"])
        compatible = pad_value == args.get("pad_value", 0) or (is_pool and not any(args["padding"]))
        if extra and min(extra) >= 0 and compatible:
            padding = [a + b for a, b in zip(args["padding"], extra, strict=True)]
            _set_arguments(node, padding=padding, **{"pad_value": pad_value} if is_pool else {})
            image = image.operand()
    if nodes.is_native(fake(args["x"])) and (fused := _match_activated_norm(image)):
        _set_arguments(node, **dict(zip(("x", "scale", "shift", "activation"), fused, strict=True)))
    else:
        _set_arguments(node, x=image.to_node())


def _drop_weight_casts(node: fx.Node) -> None:
    if is_images(node.args[0], torch.bfloat16):  # The kernel then rounds the weights itself.
        _set_arguments(node, weight=_before_round_trip(arguments(node)["weight"]))


def _drop_weight_gradient_casts(cast: Any) -> None:
    if is_images(cast, torch.float32) and nodes.is_channels_last(fake(cast)):
        gradient, half = _before_round_trip(cast), cast.args[0]
        if gradient.target is operators.conv2d_backward_weight and is_images(gradient.args[0], torch.bfloat16):
            replace(cast, gradient)
            if not half.users:
                half.graph.erase_node(half)


def _fuse_weight_gradient_layout(copy: Any) -> None:
    """Have the kernel return a gradient in its weight's layout, in place of a copy into that."""
    gradient = copy.args[1]
    if getattr(gradient, "target", None) is not operators.conv2d_backward_weight or len(gradient.users) > 1:
        return
    if is_images(copy, torch.float32) and fake(copy).shape == fake(gradient).shape and fake(copy).is_contiguous():
        with copy.graph.inserting_before(gradient):
            changed = nodes.add_call(gradient.target, *(arguments(gradient) | {"contiguous": True}).values())
        replace(copy, changed)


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
    if call and "padding" in arguments(call) and (crop := _spatial_padding(Permuted(node, axes))) and max(crop) <= 0:
        padding = [a - b for a, b in zip(arguments(call)["padding"], crop, strict=True)]
        _replace_with_fused(node, call, axes, input_shape=list(fake(node).permute(axes).shape), padding=padding)


def _fuse_residual_grad(node: fx.Node) -> None:
    for index in (1, 0) if nodes.is_residual_add(node) else ():
        call, axes = _fusable_gradient(node, index, *_EPILOGUE)
        if call:
            _replace_with_fused(node, call, axes, residual_grad=Permuted(node, axes).operand(1 - index).to_node())
            return


def _fuse_activation_backward(node: fx.Node) -> None:
    if not ((activation := _activation_of(node, _DERIVATIVES)) and nodes.same_shape_images(*node.args[:2])):
        return
    call, axes = _fusable_gradient(node, 0, "activation_input", "bn_input")
    if not call:
        # The layout is that of whichever permutation is channels-last, as a Keras model's images are [N, H, W, C].
        axes = next((order for order in (IDENTITY, (0, 3, 1, 2)) if nodes.is_native_in(node, order)), ())
        if not axes:
            return
        call = nodes.add_call(operators.finish_gradient, Permuted(node, axes).operand(0).to_node())
    source = Permuted(node, axes).operand(1)
    if activation == _activation_of(source.node, _ACTIVATIONS) == Activation.RELU and _match_activated_norm(source):
        source = source.operand()  # Autograd keeps a ReLU's output, but its input has the same sign.
    x, scale, shift = _match_norm(source) or (source.to_node(), None, None)
    _replace_with_fused(node, call, axes, activation_input=x, scale=scale, shift=shift, activation=activation)


def _fuse_gradient_sums(node: Any) -> None:
    gradient, (x, mean) = Permuted(node.args[0]).source(), node.args[1:]
    call = _producer(gradient, *_INPUT_GRADIENTS)
    if call and gradient.axes == IDENTITY and not arguments(call)["bn_input"] and x < call and mean < call:
        _set_arguments(call, bn_input=x, bn_mean=mean)
        replace(node, nodes.getitem(call, 1))


def _fuse_remaining_activation(node: fx.Node) -> None:
    """Replace a remaining activation, and the batch norm and addition before it, with `scale_shift_add`."""
    if not ((activation := _activation_of(node, _ACTIVATIONS)) and is_images(node) and any(nodes.consumers(node))):
        return

    def terms(axes: tuple[int, ...]) -> list[Permuted]:
        total = Permuted(node, axes).operand()
        addends = [total.operand(0), total.operand(1)] if nodes.is_residual_add(total.node) else [total]
        return sorted(addends, key=lambda term: term.node.target is not batch_norm.affine)

    axes = inverse(terms(IDENTITY)[0].axes)
    first, *rest = terms(axes)
    if first.node.target is not batch_norm.affine or not nodes.is_native_in(node, axes):
        return
    (x, scale, shift), other, other_scale = first.node.args, None, None
    for term in rest:
        if term.node.target is batch_norm.affine and term.axes == IDENTITY:
            other, other_scale, other_shift = term.node.args
            shift = nodes.add_call(aten.add.Tensor, shift, other_shift)
        else:
            other = term.to_node()
    fused = nodes.add_call(operators.scale_shift_add, x, scale, shift, other, other_scale, activation)
    replace(node, Permuted(fused, inverse(axes)).to_node())


FUSIONS: list[tuple[Any, Callable[[fx.Node], None]]] = [
    (operators.conv2d, _fuse_input),
    (operators.conv2d_backward_weight, _fuse_input),
    (operators.max_pool2d, _fuse_input),
    (operators.conv2d, _drop_weight_casts),
    (operators.conv2d_backward_input, _drop_weight_casts),
    (aten._to_copy.default, _drop_weight_gradient_casts),
    (aten.copy.default, _fuse_weight_gradient_layout),
    (batch_norm.moment_sums, _fuse_moment_sums),
    (aten.constant_pad_nd.default, _fuse_padding_backward),
    (aten.add.Tensor, _fuse_residual_grad),
    *((target, _fuse_activation_backward) for target in _DERIVATIVES),
    (batch_norm.gradient_sums, _fuse_gradient_sums),
    *((target, _fuse_remaining_activation) for target in _ACTIVATIONS),
]
"""(operator to match, rewrite). Keep the order: a fused operator applies its steps in this same order."""
