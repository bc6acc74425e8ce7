"""The private parts of torch that the kernels use. Where one is missing, a graph keeps ATen's operators."""

from typing import Any

import torch

UNSAFE_VIEW = [torch.ops.aten._unsafe_view.default]
"""Returns an alias, although its schema does not say so."""


def schema(operator: object) -> Any:
    return getattr(operator, "_schema", None)


def batch_norm_overloads() -> list[Any]:
    names = "native_batch_norm", "_native_batch_norm_legit"
    return [getattr(torch.ops.aten, name).default for name in names if hasattr(torch.ops.aten, name)]


def cpu_attention_overloads() -> list[Any]:
    names = "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"
    return [getattr(torch.ops.aten, name).default for name in names if hasattr(torch.ops.aten, name)]


def force_stride_order() -> Any:
    """Return the operator that makes Inductor store a tensor with given strides, or None."""
    try:
        from torch._inductor.inductor_prims import force_stride_order
    except ImportError:
        return None
    return force_stride_order
