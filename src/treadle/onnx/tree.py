"""Keeps a file's tensors in a module, at the paths that their names spell."""

from typing import Any

from torch import Tensor, nn

from treadle.errors import InputError


class Branch(nn.Module):
    """Looks like a layer of the exported model, but only holds its tensors."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(self, name, None), nn.Module):
            raise InputError(
                f"{name} only holds tensors of an ONNX graph, and cannot be replaced; "
                "to change the head, load the model with outputs= and put the new one after it"
            )
        super().__setattr__(name, value)


class Tree:
    """`fc.weight` becomes `root.fc.weight`, so that `state_dict` has the keys of the model that was exported.

    A part of a name that torch cannot take, or that is taken, gets underscores added.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._places: dict[str, tuple[nn.Module, str]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        """Add a parameter or, for any other tensor, a buffer."""
        *path, key = name.split(".")
        holder = self._root
        for part in path:
            while not part or (hasattr(holder, part) and not isinstance(getattr(holder, part), nn.Module)):
                part += "_"
            if not hasattr(holder, part):
                holder.add_module(part, Branch())
            holder = getattr(holder, part)
        while not key or hasattr(holder, key):
            key += "_"
        if isinstance(tensor, nn.Parameter):
            holder.register_parameter(key, tensor)
        else:
            holder.register_buffer(key, tensor)
        self._places[name] = holder, key

    def training(self, name: str) -> bool:
        return self._places[name][0].training

    def __getitem__(self, name: str) -> Tensor:
        return getattr(*self._places[name])

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        setattr(*self._places[name], tensor)
