"""Runs a module's convolutions in channels_last, and hides that layout from its code, as in `x.view(n, -1)`."""

import dis
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import Frame, RetryPass, map_tensors, pytree, version
from treadle.engine.nn.torch_internals import is_view
from treadle.engine.step import PythonState, disable_dispatch_modes, disable_torch_function

_VIEWS = {Tensor.view, Tensor.view_as}
_READS_LAYOUT = {Tensor.is_contiguous, Tensor.stride, Tensor.as_strided, torch.as_strided, Tensor.data_ptr}


class ChannelsLast:
    """Converts the inputs of convolutions. The weights keep their layout, so the model is unchanged outside a pass.

    `_HideLayout` cannot reach TorchScript, C++ extensions or a checkpoint's recomputation. If one of those needs the
    usual layout, the pass is run again without channels_last, which stays off if that helps.
    """

    def __init__(self, modules: Collection[nn.Module]) -> None:
        self._modules = list(modules)
        self._convolutions = [module for module in modules if isinstance(module, nn.Conv2d)]
        self._mode: _HideLayout | None = None
        self._retrying = False
        self._proven: set[bool] = set()  # The values of `Frame.training` in which a pass has succeeded.

    @contextmanager
    def around_pass(self, frame: Frame) -> Iterator[None]:
        if not self._convolutions:
            yield
            return
        retrying, real, before = self._retrying, type(frame.rng.key) is Tensor, None
        if real and not retrying and frame.training not in self._proven:
            with disable_dispatch_modes(), disable_torch_function():
                before = PythonState(self._modules)
        try:
            with ExitStack() as stack:
                for convolution in () if retrying else self._convolutions:
                    stack.enter_context(convolution.register_forward_pre_hook(self._convert))
                yield
        except RetryPass:
            if before and self._retrying:
                with disable_dispatch_modes(), disable_torch_function():
                    before.restore()
            raise
        except BaseException:
            self._retrying = False
            raise
        self._proven |= {frame.training} if real else set()
        if retrying:
            self._convolutions, self._retrying = [], False

    def run(self, forward: Callable[[Any], Any], inputs: Any) -> Any:
        """Return `forward(inputs)`, with its outputs in the usual layout."""
        if not self._convolutions or self._retrying:
            return forward(inputs)
        copied = map_tensors(Tensor.clone, inputs)  # For a retry, since the model may change them in place.
        self._mode = mode = _HideLayout()
        try:
            with mode:
                output = forward(copied)
        except (RuntimeError, _Unreachable) as error:
            if not (isinstance(error, _Unreachable) or (mode.converted and mode.missed(error))):
                raise
            self._retrying = True
            raise RetryPass from error
        finally:
            self._mode = None
        return map_tensors(lambda x: x.contiguous() if _is_converted(x) else x, output) if mode.converted else output

    def _convert(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not (inputs and isinstance(inputs[0], Tensor) and inputs[0].ndim == 4):
            return None
        converted = inputs[0].to(memory_format=torch.channels_last)
        if self._mode and converted is not inputs[0]:
            self._mode.converted = True
        return converted, *inputs[1:]


class _Unreachable(BaseException):
    """The model needs the usual layout in code that will run again outside `_HideLayout`."""


class _HideLayout(TorchFunctionMode):
    """Gives contiguous tensors to a torch call that fails without them, or that exposes the layout."""

    def __init__(self) -> None:
        super().__init__()
        self.converted = False
        self._error: Exception | None = None
        self._copies = WeakIdKeyDictionary()  # Maps each contiguous copy to (its source, their two versions).

    def missed(self, error: Exception) -> bool:
        """Return whether `error` comes from native code that this mode did not see, rather than from a `raise`."""
        *_, last = _tracebacks(error)
        raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        return not (raised or error is self._error or isinstance(error, torch.OutOfMemoryError))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.converted:
            return func(*args, **kwargs)
        if func in _READS_LAYOUT and not (func is Tensor.is_contiguous and kwargs) and args and _is_converted(args[0]):
            args = self._unconverted(args[0]), *args[1:]
        elif func in _VIEWS and not _can_view(func, args, kwargs):
            args = self._contiguous(args[0]), *args[1:]
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            result = self._call_with_copies(func, args, kwargs, error)
        if self._copies:
            self._write_through()
        return result

    def _call_with_copies(self, func: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        self._error = error
        strided = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.layout == torch.strided]
        if isinstance(error, torch.OutOfMemoryError) or all(x.is_contiguous() for x in strided):
            raise error
        copies = {id(x): self._contiguous(x) for x in strided}
        args, kwargs = pytree.tree_map(lambda x: copies.get(id(x), x), (args, kwargs))
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            raise error from None

    def _unconverted(self, tensor: Tensor) -> Tensor:
        """Make a tensor contiguous in place, so that the answer about its layout stays true for native code."""
        if is_view(tensor) or isinstance(tensor, nn.Parameter):
            return tensor
        if type(tensor) is not Tensor:  # A trace would miss the assignment.
            return self._contiguous(tensor)
        _refuse_in_checkpoint()
        tensor.data = tensor.data.contiguous()
        return tensor

    def _contiguous(self, source: Tensor) -> Tensor:
        """Return a contiguous copy that acts as an alias: `_write_through` passes on changes in either direction."""
        _refuse_in_checkpoint()
        copy = source.contiguous()
        if copy is not source and not (source.is_inference() or copy.is_inference()):
            self._copies[copy] = source, version(source), version(copy)
        return copy

    def _write_through(self) -> None:
        for copy, (source, source_version, copy_version) in list(self._copies.items()):
            if version(copy) != copy_version:
                source.copy_(copy)
            elif version(source) != source_version:
                copy.copy_(source)
            else:
                continue
            self._copies[copy] = source, version(source), version(copy)
            self._write_through()  # The source may have other copies.
            return


def _is_converted(x: Tensor) -> bool:
    if x.ndim != 4 or x.layout != torch.strided:
        return False
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def _can_view(func: Any, args: Any, kwargs: Any) -> bool:
    """Try a view on the meta device, since a call that fails while it is being traced stays in the graph."""
    tensor = args[0]
    if tensor.is_contiguous():
        return True
    with disable_dispatch_modes(), disable_torch_function():
        try:
            func(
                torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"),
                *args[1:],
                **kwargs,
            )
        except RuntimeError:
            return False
    return True


def _refuse_in_checkpoint() -> None:
    if any(
        frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        for frame, _ in traceback.walk_stack(sys._getframe())
    ):
        raise _Unreachable


def _tracebacks(error: Exception) -> Iterator[Any]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next
