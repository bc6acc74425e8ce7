"""The private parts of torch that `step` uses, and those that the packages above it share with it."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core import tensor_arguments


def disable_dispatch_modes() -> AbstractContextManager[object]:
    """Suspend dispatch modes. If torch can't, `compile="auto"` counts the block's work too, and so overestimates."""
    return getattr(getattr(torch.utils, "_python_dispatch", None), "_disable_current_modes", nullcontext)()


def disable_torch_function() -> AbstractContextManager[object]:
    """Hide the block's calls from every `TorchFunctionMode`."""
    return torch._C.DisableTorchFunction()


def named_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to a dispatcher operator by name. Those left at their defaults may be missing."""
    return dict(zip(_names(operator)[0], args, strict=False)) | dict(kwargs)


def written_tensors(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the arguments that a call to a dispatcher operator changes in place."""
    if not (written := _names(operator)[1]):
        return []
    values = named_arguments(operator, args, kwargs)
    if "running_mean" in written and not values.get("training", True):
        return []
    return list(tensor_arguments(values.get(name) for name in written))


@functools.cache
def _names(operator: Any) -> tuple[list[str], list[str]]:
    """Return the names of all of an operator's arguments, and of those that it may write to."""
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else []
    names = [argument.name for argument in arguments]
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    # The schemas of most batch-norm kernels do not declare that they update the running statistics.
    if "running_mean" in names and ("training" in names or "_stats" in operator.__name__):
        written = list(dict.fromkeys([*written, "running_mean", "running_var"]))
    return names, written
