"""An ONNX model as a torch module."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from treadle.engine.core import Tensors, copy_into
from treadle.errors import InputError, did_you_mean
from treadle.onnx import files
from treadle.onnx.forward import ForwardPass, ModuleState
from treadle.onnx.loaded_model import LoadedModel
from treadle.onnx.tensor_tree import TensorHolder, TensorTree
from treadle.onnx.torch_internals import nonstrict_trace

Names = str | Iterable[str]
_MODULES_BY_ID: "WeakValueDictionary[int, Module]" = WeakValueDictionary()


class Module(TensorHolder):
    """What `load` returns. Its parameters are the file's weights, and its buffers the batch norms' statistics.

    Inputs go by position, in the graph's order, or by name. One output is returned as a tensor, and several
    as a tuple. The methods take the file's names for tensors, or patterns such as `encoder.*`.
    """

    def __init__(
        self, file: files.File, outputs: Sequence[str] | None, forced_weights: Collection[str], lift: bool | None
    ) -> None:
        super().__init__()
        tensors: Tensors = {}
        self._loaded = LoadedModel(file, outputs, forced_weights, tensors)
        self._forward = ForwardPass(self._loaded, lift)
        self._frozen = tuple(self._loaded.frozen)
        dtypes = {torch.float32, *(x.dtype for x in tensors.values())}
        self._dtype_markers = {dtype: torch.empty(0, dtype=dtype) for dtype in dtypes}
        self._tree = TensorTree(self)
        for name in self._loaded.weights:
            self._tree.add(name, nn.Parameter(tensors[name]))
        for name in self._loaded.statistics:
            self._tree.add(name, tensors[name].to(torch.promote_types(tensors[name].dtype, torch.float32)))
        self.train(self._loaded.training)
        _MODULES_BY_ID[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _MODULES_BY_ID[id(self)] = self

    @property
    def input_names(self) -> list[str]:
        return list(self._loaded.graph.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self._loaded.graph.outputs)

    @property
    def tensor_names(self) -> list[str]:
        """The tensors that the nodes compute, in order. Any can be one of `load`'s outputs."""
        return list(self._loaded.graph.producers)

    @property
    def fixed_statistics(self) -> list[str]:
        """The batch norm statistics that the graph computes or shares. They cannot train, so must be frozen."""
        return list(self._loaded.fixed_statistics)

    def weights(self, *patterns: str) -> Tensors:
        """Return the weights that match, or all of them. The frozen ones have `requires_grad` off."""
        names = self._loaded.weights
        return {name: self._tree[name] for name in (_matching(patterns, names) if patterns else names)}

    def statistics(self) -> Tensors:
        """Return the batch norms' running means and variances."""
        return {name: self._tree[name] for name in self._loaded.statistics}

    def freeze(self, *patterns: str) -> Self:
        """Freeze the matching weights and statistics, or all. A batch norm with frozen statistics runs in eval mode."""
        return self._set_frozen(patterns, frozen=True)

    def unfreeze(self, *patterns: str) -> Self:
        return self._set_frozen(patterns, frozen=False)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        state = self._state()
        if torch.compiler.is_dynamo_compiling():
            # Dynamo cannot trace the interpreter's Python code, so have it record only the tensor operations.
            state_fields = state.tensors, state.training, state.frozen, list(state.dtype_markers.values())
            outputs, new_statistics = nonstrict_trace(_traced)(id(self), state_fields, inputs, named)
        else:
            outputs, new_statistics = self._forward.run(state, inputs, named)
        copy_into(state.tensors, new_statistics)
        return outputs

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"

    def _state(self) -> ModuleState:
        # Honour `module.bn1.eval()`, the usual way to stop one batch norm from updating.
        in_eval = tuple(name for name in self._loaded.statistics if not self._tree.training(name))
        tensors = self.weights() | self.statistics()
        return ModuleState(tensors, self.training, self._frozen + in_eval, self._dtype_markers)

    def _set_frozen(self, patterns: Sequence[str], *, frozen: bool) -> Self:
        statistics = [*self._loaded.statistics, *self._loaded.fixed_statistics]
        known = [*self._loaded.weights, *statistics]
        names = set(_matching(patterns, known) if patterns else known)
        for name in names.intersection(self._loaded.weights):
            self._tree[name].requires_grad_(not frozen)
        names.intersection_update(statistics)
        self._frozen = tuple(sorted(names.union(self._frozen) if frozen else set(self._frozen) - names))
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Called by `to`, `half` and so on. Statistics stay at least float32, since a variance overflows float16."""
        before = self.statistics()
        super()._apply(fn, recurse)
        self._dtype_markers = {dtype: fn(marker) for dtype, marker in self._dtype_markers.items()}
        for name, tensor in self.statistics().items():
            if tensor.dtype.itemsize < 4:
                self._tree[name] = before[name].to(tensor.device, torch.float32)
        return self


def _traced(identity: int, state_fields: tuple[Any, ...], *arguments: Any) -> tuple[Any, Tensors]:
    """Run the module with this id. `nonstrict_trace` takes only tensors and plain values, and retraces on a change."""
    module, (tensors, training, frozen, markers) = _MODULES_BY_ID[identity], state_fields
    dtype_markers = dict(zip(module._dtype_markers, markers, strict=True))
    return module._forward.run(ModuleState(tensors, training, frozen, dtype_markers), *arguments)


def load(
    source: files.Source, *, outputs: Names | None = None, train: Names | None = None, lift: bool | None = None
) -> Module:
    """Load an ONNX model for training. It starts in the mode that it was exported in, which is usually `eval`.

    Args:
        source: A path, the bytes of a file, or a `ModelProto`, which is not changed.
        outputs: Tensors to return in place of the graph's outputs. Nodes that they do not need are left out.
        train: Names or patterns of the only weights and statistics to train. A full name may also be that of a
            float tensor that is not treated as a weight by default.
        lift: Whether a first axis that the file fixes is a batch of independent samples, so that it may have any
            length. None decides from the graph, and raises at the call if it does not show that.

    Raises:
        ValueError: The file is damaged, has unsupported operators, or lacks something that is named here.
    """
    chosen = [] if train is None else _as_list(train)
    if outputs is not None and not (outputs := _as_list(outputs)):
        raise InputError("outputs is empty; leave it out to get the graph's own")
    if lift is not None and not isinstance(lift, bool):
        raise InputError(f"lift={lift!r} is not valid; use True, False or None")
    module = Module(files.read(source), outputs, chosen, lift)
    if train is not None:
        module.freeze()
    return module.unfreeze(*chosen) if chosen else module


def save(module: Module, path: str | os.PathLike[str], *, inference: bool = False) -> None:
    """Write the whole graph that was loaded, with the module's weights and statistics in the file's own types.

    With `inference`, batch norm and dropout nodes that were exported in training mode are switched to eval mode.
    """
    if not isinstance(module, Module):
        raise TypeError(f"save takes a module that treadle.onnx.load returned, not a {type(module).__name__}")
    files.write(module._loaded.file_with(module.weights() | module.statistics(), inference=inference), path)


def _as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    known, found = set(names), set()
    for pattern in patterns:
        matches = [pattern] if pattern in known else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise InputError(f"no weight matches {pattern!r}{did_you_mean(pattern, names)}")
        found.update(matches)
    return [name for name in names if name in found]
