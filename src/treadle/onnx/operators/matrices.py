"""Matrix products, and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.onnx.registry import UseExpansion, operator


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 1,
) -> Tensor:
    """Gemm. Opset 6's `broadcast` is ignored, because broadcasting a `c` that has the full shape changes nothing."""
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    if c is not None and a.ndim == 2 and a.is_floating_point():
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    result = a @ b if alpha == 1 else alpha * (a @ b)
    if c is not None and beta:
        # Cast the bias, because under autocast it is float32 and would promote the 16-bit product.
        result = result + (c if beta == 1 else beta * c).to(result.dtype)
    return result if a.is_floating_point() else result.to(a.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    result = torch.einsum(equation, *operands)
    return result if result.is_floating_point() else result.to(operands[0].dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *cache: Tensor | None,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int,
) -> Tensor:
    """The cases common in training use torch's fused kernel. The rest fall back to ONNX's definition."""
    windowed = max(left_window_size, right_window_size) >= 0
    if outputs > 1 or softcap or softmax_precision or windowed or any(part is not None for part in cache):
        raise UseExpansion
    if mask is not None and (is_causal or mask.ndim < 2 or mask.shape[-1] != key.shape[-2]):
        raise UseExpansion
    if mask is not None and mask.dtype != torch.bool:
        mask = mask.to(query.dtype)
    flat = query.ndim == 3
    if flat:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (x.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for x in (key, value))
    grouped = query.shape[1] != key.shape[1]
    result = F.scaled_dot_product_attention(
        query, key, value, mask, 0, bool(is_causal), scale=scale, enable_gqa=grouped
    )
    return result.transpose(1, 2).flatten(2) if flat else result
