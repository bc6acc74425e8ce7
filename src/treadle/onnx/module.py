"""An ONNX model as a torch module."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from treadle.engine.core import Tensors, copy_into
from treadle.errors import InputError, nearest
from treadle.onnx import files
from treadle.onnx.content import Content
from treadle.onnx.passes import Passes, Setting
from treadle.onnx.torch_internals import nonstrict_trace
from treadle.onnx.tree import Branch, Tree

Names = str | Iterable[str]
_LIVING: "WeakValueDictionary[int, Module]" = WeakValueDictionary()


class Module(Branch):
    """What `load` returns. Its parameters are the file's weights, and its buffers the batch norms' statistics.

    Inputs go by position, in the graph's order, or by name. One output is returned as a tensor, and several
    as a tuple. The methods take the file's names for tensors, or patterns such as `encoder.*`.
    """

    def __init__(self, file: files.File, outputs: Sequence[str] | None, promoted: Collection[str]) -> None:
        super().__init__()
        tensors: Tensors = {}
        self._content = Content(file, outputs, promoted, tensors)
        self._passes = Passes(self._content)
        self._frozen = (*self._content.fixed, *self._content.frozen)
        self._floats = {
            dtype: torch.empty(0, dtype=dtype) for dtype in {torch.float32, *(x.dtype for x in tensors.values())}
        }
        self._tree = Tree(self)
        for name in self._content.weights:
            self._tree.add(name, nn.Parameter(tensors[name]))
        for name in self._content.statistics:
            self._tree.add(name, tensors[name].to(torch.promote_types(tensors[name].dtype, torch.float32)))
        self.train(self._content.training)
        _LIVING[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _LIVING[id(self)] = self

    @property
    def input_names(self) -> list[str]:
        return list(self._content.graph.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self._content.graph.outputs)

    @property
    def tensor_names(self) -> list[str]:
        """All that the nodes compute, in order. Any can be one of `load`'s outputs."""
        return list(self._content.graph.makers)

    def weights(self, *patterns: str) -> Tensors:
        """Return the weights that match, or all of them. The frozen ones have `requires_grad` off."""
        names = self._content.weights
        return {name: self._tree[name] for name in (_matching(patterns, names) if patterns else names)}

    def statistics(self) -> Tensors:
        """Return the batch norms' moving means and variances."""
        return {name: self._tree[name] for name in self._content.statistics}

    def freeze(self, *patterns: str) -> Self:
        """Fix the weights and statistics that match, or all. A batch norm with fixed statistics runs as in `eval`."""
        return self._set_frozen(patterns, frozen=True)

    def unfreeze(self, *patterns: str) -> Self:
        return self._set_frozen(patterns, frozen=False)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        setting = self._setting()
        if torch.compiler.is_dynamo_compiling():
            # Dynamo would follow the interpreter's Python, and give up. This has it trace the tensor operations only.
            plain = setting.tensors, setting.training, setting.frozen, list(setting.floats.values())
            outputs, moved = nonstrict_trace(_traced)(id(self), plain, inputs, named)
        else:
            outputs, moved = self._passes.whole(setting, inputs, named)
        copy_into(setting.tensors, moved)
        return outputs

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"

    def _setting(self) -> Setting:
        # `module.bn1.eval()` is how torch's users stop one batch norm.
        resting = tuple(name for name in self._content.statistics if not self._tree.training(name))
        return Setting(self.weights() | self.statistics(), self.training, self._frozen + resting, self._floats)

    def _set_frozen(self, patterns: Sequence[str], *, frozen: bool) -> Self:
        every = [*self._content.weights, *self._content.statistics]
        names = set(_matching(patterns, every) if patterns else every)
        for name in names.intersection(self._content.weights):
            self._tree[name].requires_grad_(not frozen)
        names.intersection_update(self._content.statistics)
        self._frozen = tuple(sorted(names.union(self._frozen) if frozen else set(self._frozen) - names))
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Statistics stay in float32 or wider, since a variance soon overflows float16."""
        before = self.statistics()
        super()._apply(fn, recurse)
        self._floats = {dtype: fn(marker) for dtype, marker in self._floats.items()}
        for name, tensor in self.statistics().items():
            if tensor.dtype.itemsize < 4:
                self._tree[name] = before[name].to(tensor.device, torch.float32)
        return self


def _traced(identity: int, plain: tuple[Any, ...], *arguments: Any) -> tuple[Any, Tensors]:
    """Only tensors and plain values can be passed here. Dynamo traces again when one of the latter changes."""
    module, (tensors, training, frozen, markers) = _LIVING[identity], plain
    floats = dict(zip(module._floats, markers, strict=True))
    return module._passes.whole(Setting(tensors, training, frozen, floats), *arguments)


def load(source: files.Source, *, outputs: Names | None = None, train: Names | None = None) -> Module:
    """Load an ONNX model for training. It starts in the mode that it was exported in, which is usually `eval`.

    Args:
        source: A path, the bytes of a file, or a `ModelProto`, which is not changed.
        outputs: Tensors to return in place of the graph's outputs. Nodes that they do not need are left out.
        train: Names or patterns of the only weights and statistics to train. A full name may also be that of a
            float tensor which is not taken for a weight by default.

    Raises:
        ValueError: The file is damaged, has unsupported operators, or lacks something that is named here.
    """
    chosen = [] if train is None else _listed(train)
    if outputs is not None and not (outputs := _listed(outputs)):
        raise InputError("outputs is empty; leave it out to get the graph's own")
    module = Module(files.read(source), outputs, chosen)
    if train is not None:
        module.freeze()
    return module.unfreeze(*chosen) if chosen else module


def save(module: Module, path: str | os.PathLike[str], *, inference: bool = False) -> None:
    """Write the whole graph that was loaded, with the module's weights and statistics in the file's own types.

    With `inference`, batch norm and dropout nodes that were exported in training mode are taken out of it.
    """
    if not isinstance(module, Module):
        raise TypeError(f"save takes a module that treadle.onnx.load returned, not a {type(module).__name__}")
    files.write(module._content.file_with(module.weights() | module.statistics(), inference=inference), path)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    known, found = set(names), set()
    for pattern in patterns:
        matches = [pattern] if pattern in known else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise InputError(f"no weight matches {pattern!r}{nearest(pattern, names)}")
        found.update(matches)
    return [name for name in names if name in found]
