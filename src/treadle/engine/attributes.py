"""The Python attributes of a model's layers, which a traced graph freezes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

_PLAIN = (bool, int, float, str)


@dataclass(frozen=True)
class Attributes:
    modules: Mapping[str, nn.Module]
    is_bookkeeping: Callable[[str], bool]
    """Picks out the attributes that are the framework's own, and do not steer a pass."""

    def settings(self) -> list[object]:
        """Return the numbers, flags and strings that the modules hold, and which loose tensors they hold."""
        return [
            (name, id(value) if isinstance(value, Tensor) else value)
            for module in self.modules.values()
            for name, value in self._read(module).items()
            if isinstance(value, (*_PLAIN, Tensor))
        ]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo what the block does to the attributes, and raise if there was anything to undo.

        A graph replays tensor operations only. It would never advance a counter or append to a list.
        """
        before = {path: self._read(module) for path, module in self.modules.items()}
        contents = {
            (path, name): value.copy()
            for path, attributes in before.items()
            for name, value in attributes.items()
            if isinstance(value, (list, dict))
        }
        changed = []
        try:
            yield
        finally:
            for path, module in self.modules.items():
                for name, value in self._read(module).items():
                    if name not in before[path]:
                        delattr(module, name)
                    elif not _same(value, before[path][name]):
                        setattr(module, name, before[path][name])
                    elif (path, name) in contents and not _same_items(value, contents[path, name]):
                        value.clear()
                        (value.update if isinstance(value, dict) else value.extend)(contents[path, name])
                    else:
                        continue
                    changed.append(f"{path}.{name}".lstrip("."))
        if changed:
            raise RuntimeError(f"it changes the Python attribute {changed[0]}")

    def _read(self, module: nn.Module) -> dict[str, Any]:
        own = {name: value for name, value in vars(module).items() if not self.is_bookkeeping(name)}
        return own | {name: module._buffers[name] for name in module._non_persistent_buffers_set}


def _same(new: object, old: object) -> bool:
    return new is old or (isinstance(new, _PLAIN) and isinstance(old, _PLAIN) and new == old)


def _same_items(new: Any, old: Any) -> bool:
    if isinstance(new, dict):
        new, old = new.values(), old.values()
    return len(new) == len(old) and all(map(_same, new, old))
