"""What a dispatch mode needs to know about the operators and tensors that it sees."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.engine.step.torch_internals import named_arguments

aten = torch.ops.aten
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted}
_UNINITIALISED |= {aten.new_empty, aten.new_empty_strided}


def storage_of(tensor: Tensor) -> Any:
    """Return the object that a tensor shares with its views. For a sparse tensor, that is the tensor itself."""
    try:
        return tensor.untyped_storage()
    except NotImplementedError:
        return tensor


def operands(*values: Any) -> list[Tensor]:
    """Return the tensors in an operator's arguments or results. Like `tensors_in`, but several times faster."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += operands(*(value.values() if isinstance(value, dict) else value))
    return found


def is_aten(operator: Any) -> bool:
    return getattr(operator, "namespace", "") == "aten"


def is_view(operator: Any) -> bool:
    """Return whether an operator only makes or changes a view, and so reads no values."""
    return is_aten(operator) and (operator.is_view or torch.Tag.inplace_view in operator.tags)


def is_uninitialised(operator: Any) -> bool:
    """Return whether an operator is `torch.empty` or one of its variants."""
    return is_aten(operator) and operator.overloadpacket in _UNINITIALISED


def is_random(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call draws random numbers. Fused attention and RNNs do so only for dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    values = named_arguments(operator, args, kwargs)
    if "attention" in operator.__name__:
        return bool(values.get("dropout_p"))
    return bool(values.get("dropout", True))


def exact_copy(tensor: Tensor) -> Tensor:
    """Like `clone`, but keeps the strides of a slice or an expanded tensor too, since kernels go by them."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if span == tensor.numel() or not tensor.numel():
        return tensor.clone()
    return tensor.as_strided([span], [1]).clone().as_strided(tensor.shape, tensor.stride())
