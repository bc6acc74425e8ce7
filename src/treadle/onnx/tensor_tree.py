"""Registers a file's tensors as parameters and buffers of nested modules, following their dotted names."""

from typing import Any

from torch import Tensor, nn

from treadle.errors import InputError


class TensorHolder(nn.Module):
    """A submodule that has the name of an exported layer, but only holds its tensors and cannot be called."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(self, name, None), nn.Module):
            raise InputError(
                f"{name} only holds tensors of an ONNX graph, and cannot be replaced; "
                "to change the head, load the model with outputs= and put the new one after it"
            )
        super().__setattr__(name, value)


class TensorTree:
    """`fc.weight` becomes `root.fc.weight`, so that `state_dict` has the keys of the model that was exported.

    Underscores are appended to a name component that is empty or is already an attribute.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._locations: dict[str, tuple[nn.Module, str]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        *path, key = name.split(".")
        holder = self._root
        for part in path:
            while not part or (hasattr(holder, part) and not isinstance(getattr(holder, part), nn.Module)):
                part += "_"
            if not hasattr(holder, part):
                holder.add_module(part, TensorHolder())
            holder = getattr(holder, part)
        while not key or hasattr(holder, key):
            key += "_"
        if isinstance(tensor, nn.Parameter):
            holder.register_parameter(key, tensor)
        else:
            holder.register_buffer(key, tensor)
        self._locations[name] = holder, key

    def training(self, name: str) -> bool:
        return self._locations[name][0].training

    def __getitem__(self, name: str) -> Tensor:
        return getattr(*self._locations[name])

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        setattr(*self._locations[name], tensor)
