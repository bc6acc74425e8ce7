"""Linear layers, GELU and attention in C++, in float32 or bfloat16. Channel counts must suit `native.target_for`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile.kernels import native, operators
from treadle.engine.compile.kernels.registry import native_op


def _matrix(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return operators.empty_images(like, (1, columns, 1, rows), dtype).as_strided((rows, columns), (columns, 1))


def _contiguous(x: Tensor | None) -> Any:
    return None if x is None else x.contiguous()


def _empty_packed(weight: Tensor, arithmetic: torch.dtype) -> Tensor:
    outputs, inputs = weight.shape
    return _matrix(weight, inputs * arithmetic.itemsize // 4 + (arithmetic == torch.int16), outputs, torch.float32)


@native_op(_empty_packed)
def pack_weight(weight: Tensor, arithmetic: torch.dtype) -> Tensor:
    """Round a float32 weight [outputs, inputs] to float32, bfloat16 or int16, in the layout that `linear` reads."""
    int16 = arithmetic == torch.int16
    transposed = not int16 and not weight.is_contiguous() and weight.t().is_contiguous()
    weight, packed = weight if transposed else weight.contiguous(), _empty_packed(weight, arithmetic)
    native.call(
        native.target_for(arithmetic, *weight.shape), "pack_weight", weight, *weight.shape, transposed, int16, packed
    )
    return packed


def _empty_linear(x: Tensor, packed: Tensor, arithmetic: torch.dtype, *rest: Any) -> Tensor:
    has_residual = len(rest) > 6 and rest[6] is not None
    return _matrix(
        x, len(x), packed.shape[1], torch.float32 if has_residual or arithmetic == torch.int16 else arithmetic
    )


@native_op(_empty_linear)
def linear(
    x: Tensor,
    packed: Tensor,
    arithmetic: torch.dtype,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
    activation: int = 0,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Return activation(layer_norm(x) @ weight.T + bias) * scale + residual, with each step that has its arguments.

    The activation is a GELU. `x` is float32, or bfloat16 if the arithmetic is and there is no norm. The other tensors
    are float32, and so is the result, except in bfloat16 without a residual. With int16, each row of `x` is quantised.
    """
    result = _empty_linear(x, packed, arithmetic, *[None] * 6, residual)
    tensors = [*map(_contiguous, (x, norm_weight, norm_bias, packed, bias, scale, residual)), result]
    sizes = *x.shape, packed.shape[1], x.dtype == torch.float32, arithmetic == torch.int16
    layer = native.Linear(*map(native.address, tensors), *sizes, activation)
    native.call(native.target_for(arithmetic, x.shape[1], packed.shape[1]), "linear", layer, float(eps))
    return result


@native_op(lambda grad_output, x: x.new_empty(grad_output.shape[1], x.shape[1], dtype=torch.float32))
def linear_backward_weight(grad_output: Tensor, x: Tensor) -> Tensor:
    """Return `grad_output.T @ x` in float32, as the gradient of a 1x1 convolution's weights."""
    if x.shape[1] > 2 * grad_output.shape[1]:  # The kernel keeps a band of `x` in the cache, so that should be narrow.
        return linear_backward_weight(x, grad_output).t().contiguous()
    width, shape = math.gcd(len(x), 16), (grad_output.shape[1], x.shape[1])
    count = 1 if len(x) % (2 * width) else 2  # The bfloat16 kernel works on two images at a time.
    if x.dtype == torch.bfloat16 and count == 1 and width > 1:
        count, width = 2, width // 2
    x, grad = (t.contiguous().view(count, -1, width, t.shape[1]).permute(0, 3, 1, 2) for t in (x, grad_output))
    return operators.conv2d_backward_weight(x, (*shape, 1, 1), grad, 1, [0] * 4).as_strided(shape, (shape[1], 1))


def _empty_like_matrix(x: Tensor, *_: Any) -> Tensor:
    return _matrix(x, len(x), x.shape[1], x.dtype)


@native_op(_empty_like_matrix)
def gelu(x: Tensor, activation: int) -> Tensor:
    result = _empty_like_matrix(x)
    native.call(native.target_for(x.dtype, x.shape[1]), "gelu_forward", x.contiguous(), *x.shape, activation, result)
    return result


def _empty_gelu_backward(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_like_matrix(x), x.new_zeros(x.shape[1], dtype=torch.float32)


@native_op(_empty_gelu_backward)
def gelu_backward(grad_output: Tensor, x: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    """Return the gradient of the matrix `x`, and the float32 sums of its columns."""
    target, outputs = native.target_for(x.dtype, x.shape[1]), _empty_gelu_backward(x)
    native.call(target, "gelu_backward", grad_output.contiguous(), x.contiguous(), *x.shape, activation, *outputs)
    return outputs


def _adjacent_channels(x: Tensor) -> Tensor:
    """In bfloat16, the kernels also need each token to start on a pair of channels."""
    return x if x.stride(3) == 1 and x.stride(2) % 2 == 0 else x.clone(memory_format=torch.contiguous_format)


def _empty_heads(like: Tensor) -> Tensor:
    """Return [sample, head, token, channel] stored token by token, as the next linear layer reads it."""
    samples, heads, tokens, channels = like.shape
    matrix = _matrix(like, samples * tokens, heads * channels, like.dtype)
    return matrix.as_strided(like.shape, (tokens * heads * channels, channels, heads * channels, 1))


def _empty_attention(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    samples, heads, tokens, _channels = query.shape
    return _empty_heads(query), query.new_empty(samples, tokens, heads, dtype=torch.float32).transpose(1, 2)


def _operands(tensors: Sequence[Tensor], logsumexp: Tensor | None) -> native.Attention:
    """`tensors` are the query, key, value and output."""
    query, key, *_ = tensors
    heads = (native.Heads(native.address(x), *x.stride()[:3]) for x in tensors)
    return native.Attention(*heads, native.address(logsumexp), *query.shape[:3], *key.shape[2:])


@native_op(_empty_attention)
def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return softmax(query @ key.mT * scale) @ value, and each query's log-sum-exp."""
    inputs, (output, logsumexp) = [*map(_adjacent_channels, (query, key, value))], _empty_attention(query)
    native.call(
        native.target_for(query.dtype, query.shape[3]),
        "attention",
        _operands([*inputs, output], logsumexp),
        float(scale),
    )
    return output, logsumexp


@native_op(lambda _, *inputs: tuple(map(_empty_heads, inputs[:3])))
def attention_backward(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    grad_output, *tensors = map(_adjacent_channels, (grad_output, query, key, value, output))
    logsumexp, grads = logsumexp.transpose(1, 2).contiguous(), (*map(_empty_heads, (query, key, value)),)
    operands = _operands(tensors, logsumexp), _operands([*grads, grad_output], None)
    native.call(native.target_for(query.dtype, query.shape[3]), "attention_backward", *operands, float(scale))
    return grads  # type: ignore[return-value]
