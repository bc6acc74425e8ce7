"""Puts the native linear layers and attention into a graph, and fuses a transformer block's other steps into them."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from treadle.engine.compile.kernels import algorithms, torch_internals, transformer
from treadle.engine.compile.kernels.operators import Activation
from treadle.engine.compile.kernels.rewriting.in_place import is_never_written
from treadle.engine.compile.kernels.rewriting.nodes import (
    add_call,
    arguments,
    cast,
    fake,
    getitem,
    replace,
    replace_if_alike,
    results,
)

aten = torch.ops.aten

_RESHAPES = (
    aten.view.default,
    aten.reshape.default,
    aten.detach.default,
    aten.clone.default,
    *torch_internals.UNSAFE_VIEW,
)
_GELUS = {"none": Activation.GELU, "tanh": Activation.TANH_GELU}


def _before_cast(node: Any) -> fx.Node:
    """Return a weight or bias in float32: the tensor that autocast rounded, if that can still be read."""
    if node.target in (aten.t.default, aten.detach.default) and fake(node).dtype != torch.float32:
        return add_call(node.target, _before_cast(node.args[0]))
    is_cast = node.target is aten._to_copy.default and fake(node.args[0]).dtype == torch.float32
    usable = is_cast and fake(node.args[0]).is_cpu and is_never_written(node) and is_never_written(node.args[0])
    return node.args[0] if usable else cast(node)


def lower_matmul(node: Any, *, inference: bool, quantise: bool) -> None:
    *bias, left, right = node.args
    if node.kwargs or any(fake(each).shape != fake(right).shape[1:] for each in bias):
        return
    x, weight = fake(left), fake(right)
    if any(fake(each).layout != torch.strided or fake(each).dtype != x.dtype for each in node.args):
        return
    if x.is_contiguous():
        if arithmetic := algorithms.linear_arithmetic(x, weight.shape[1], inference=inference, quantise=quantise):
            packed = add_call(transformer.pack_weight, add_call(aten.t.default, _before_cast(right)), arithmetic)
            replace(node, add_call(transformer.linear, left, packed, arithmetic, *map(_before_cast, bias)))
    elif not bias and x.t().is_contiguous() and weight.is_contiguous() and algorithms.weight_gradient_wins(x, weight):
        gradient = add_call(transformer.linear_backward_weight, add_call(aten.t.default, left), right)
        replace(node, cast(gradient, x.dtype))


def _drop_gradient_casts(node: Any) -> None:
    """Keep a weight's gradient in float32, in place of rounding it to bfloat16 and back."""
    transposes, source = 0, node.args[0]
    while source.target is aten.t.default:
        transposes, source = transposes + 1, source.args[0]
    is_rounded = source.target is aten._to_copy.default and source.args[0].target is transformer.linear_backward_weight
    in_bfloat16 = is_rounded and fake(source.args[0].args[0]).dtype == fake(source).dtype == torch.bfloat16
    if in_bfloat16 and fake(node).dtype == torch.float32 and len(source.users) == 1 and is_never_written(source):
        gradient = add_call(aten.t.default, source.args[0]) if transposes % 2 else source.args[0]
        replace_if_alike(node, gradient)


def _lower_attention(node: fx.Node) -> None:
    args = arguments(node)
    inputs = [args[name] for name in ("query", "key", "value")]
    if args["attn_mask"] or args["is_causal"] or args["dropout_p"] or not algorithms.attention_wins(*map(fake, inputs)):
        return
    scale = fake(inputs[0]).shape[3] ** -0.5 if args["scale"] is None else args["scale"]
    if "grad_out" in args:
        call = add_call(
            transformer.attention_backward, args["grad_out"], *inputs, args["out"], args["logsumexp"], scale
        )
    else:
        call = add_call(transformer.attention, *inputs, scale)
    for index, expected in enumerate(fake(node)):
        for old in results(node, index):
            new = getitem(call, index)
            if fake(new).stride() != expected.stride():  # Later views rely on ATen's strides.
                empty = add_call(aten.new_empty_strided.default, new, list(expected.shape), list(expected.stride()))
                new = add_call(aten.copy_.default, empty, new)
            replace(old, new)
    if not node.users:  # Dead code elimination keeps an operator that can draw random numbers.
        node.graph.erase_node(node)


def _before_reshapes(node: Any) -> Any:
    """Return the node that computed these values, in this order. Nothing may write to it or to a copy on the way."""
    while node.target in _RESHAPES and fake(node.args[0]).is_contiguous() and is_never_written(node):
        node = node.args[0]
    return node if is_never_written(node) else None


def _is_vector(node: Any, size: int) -> bool:
    x = node.meta["val"] if isinstance(node, fx.Node) else None
    return isinstance(x, Tensor) and x.shape == (size,) and x.dtype == torch.float32 and is_never_written(node)


def _fuse_norm(node: fx.Node) -> None:
    """Fuse the layer norm and the cast before a linear layer, if only linear layers read their result."""
    args = arguments(node)
    rows, size = fake(args["x"]).shape
    source = _before_reshapes(args["x"])
    if source and source.target is aten._to_copy.default and fake(source.args[0]).is_contiguous():
        source = _before_reshapes(source.args[0])
    if not (source and source.target is operator.getitem and source.args[1] == 0 and _only_feeds_linears(source)):
        return
    if source.args[0].target is not aten.native_layer_norm.default:
        return
    x, shape, weight, bias, eps = source.args[0].args
    plain = list(shape) == [size] and _is_vector(weight, size) and _is_vector(bias, size)
    if plain and fake(x).dtype == torch.float32 and fake(x).is_cpu and is_never_written(x):
        x = add_call(aten.reshape.default, x, [rows, size])
        node.args = tuple((args | {"x": x, "norm_weight": weight, "norm_bias": bias, "eps": eps}).values())


def _only_feeds_linears(node: fx.Node) -> bool:
    passes_on = (*_RESHAPES, aten._to_copy.default)
    return all(
        user.target is transformer.linear or (user.target in passes_on and _only_feeds_linears(user))
        for user in node.users
    )


def _sole_linear(node: Any, *free_steps: str) -> Any:
    """Return the linear layer whose result `node` is, if nothing else reads that and `free_steps` are unused."""
    while isinstance(node, fx.Node) and len(node.users) == 1:
        if node.target is transformer.linear:
            args = arguments(node)
            unchanged = all(map(is_never_written, node.all_input_nodes))  # They will be read later.
            return node if unchanged and not any(args[step] for step in free_steps) else None
        node = node.args[0] if node.target in _RESHAPES and fake(node).is_contiguous() else None
    return None


def _replace_with_fused(node: fx.Node, call: fx.Node, **changes: Any) -> None:
    fused = add_call(transformer.linear, *(arguments(call) | changes).values())
    replace(node, add_call(aten.view.default, fused, list(fake(node).shape)))


def _fuse_gelu(node: fx.Node) -> None:
    if call := _sole_linear(node.args[0], "activation", "scale", "residual"):
        _replace_with_fused(node, call, activation=int(_GELUS[arguments(node)["approximate"]]))


def _as_matrix(node: Any) -> fx.Node:
    return add_call(aten.reshape.default, node, [-1, fake(node).shape[-1]])


def _lower_gelu(node: Any) -> None:
    """For a GELU that no linear layer has taken, or its gradient."""
    x = fake(node.args[-1])
    alike = all(fake(each).shape == x.shape and fake(each).dtype == x.dtype for each in (node, *node.args))
    if alike and algorithms.gelu_wins(x) and fake(node).is_contiguous():
        operands = *map(_as_matrix, node.args), int(_GELUS[arguments(node)["approximate"]])
        forward = node.target is aten.gelu.default
        call = add_call(transformer.gelu if forward else transformer.gelu_backward, *operands)
        replace(node, add_call(aten.view.default, call if forward else getitem(call, 0), list(x.shape)))


def _fuse_bias_gradient(node: Any) -> None:
    source, x = _before_reshapes(node.args[0]), fake(node.args[0])
    if not (source and source.target is operator.getitem and source.args[0].target is transformer.gelu_backward):
        return
    if x.shape == fake(source).shape and x.ndim == 2 and node.args[1] == [0] and is_never_written(node):
        sums = cast(getitem(source.args[0], 1), fake(node).dtype)
        replace(node, add_call(aten.clone.default, add_call(aten.view.default, sums, list(fake(node).shape))))


def _fuse_residual(node: Any) -> None:
    """Fuse `linear * scale + residual`, or the same without a layer scale, if the sum is in float32."""
    total = fake(node)
    if arguments(node)["alpha"] != 1 or total.dtype != torch.float32 or not (total.ndim and total.is_contiguous()):
        return
    for branch, residual in (node.args[:2], node.args[1::-1]):
        if not all(isinstance(x, fx.Node) and fake(x).shape == total.shape for x in (branch, residual)):
            return
        scale = None
        if branch.target is aten.mul.Tensor and len(branch.users) == 1 and _is_vector(branch.args[1], total.shape[-1]):
            branch, scale = branch.args
        call = _sole_linear(branch, "scale", "residual")
        same_columns = call and fake(branch).shape == total.shape and fake(call).shape[1] == total.shape[-1]
        if same_columns and fake(residual).dtype == torch.float32:
            residual = add_call(aten.reshape.default, residual, list(fake(call).shape))
            _replace_with_fused(node, call, scale=scale, residual=residual)
            return


ATTENTION_LOWERINGS = dict.fromkeys(torch_internals.cpu_attention_overloads(), _lower_attention)
LINEAR_FUSIONS: list[tuple[Any, Callable[[fx.Node], None]]] = [
    (aten._to_copy.default, _drop_gradient_casts),
    (transformer.linear, _fuse_norm),
    (aten.gelu.default, _fuse_gelu),
    (aten.add.Tensor, _fuse_residual),
    (aten.gelu.default, _lower_gelu),
    (aten.gelu_backward.default, _lower_gelu),
    (aten.sum.dim_IntList, _fuse_bias_gradient),
]
