"""Activation checkpointing that runs no Python twice.

A stage's operators are recorded on a `Tape`. When the stage ends, the tensors that autograd saved in it are dropped.
When the backward pass first needs one, the tape is replayed. So counters, hooks and host random numbers act only once.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from treadle.engine.core import TorchDispatchMode, version
from treadle.engine.step.tape import Tape, Value, copy_on_write
from treadle.engine.step.torch_internals import disable_torch_function, written_tensors

log = logging.getLogger("treadle")

_RECORDER: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)
_TOLERANCE = 0.02
"""How far a replayed tensor may be from the original, relative to its norm. Some GPU kernels are not deterministic."""


class Recomputation:
    """Recomputes a model's stages. Each stage's first tape is replayed at once, and compared with the original."""

    def __init__(self) -> None:
        self._faithful: dict[int, bool] = {}

    @contextmanager
    def around_pass(self) -> Iterator[None]:
        """Enter this around the forward pass and the loss, outside `KeyedRNG`, so that it sees masks as arithmetic."""
        with _Recorder() as recorder:
            token = _RECORDER.set(recorder)
            try:
                yield
            finally:
                _RECORDER.reset(token)

    @contextmanager
    def around_stages(self, recomputed: Collection[int]) -> Iterator[Callable[[int], None]]:
        """Yield a function to call with each stage's index as it starts."""
        recorder = _RECORDER.get()
        assert recorder is not None

        def start(index: int) -> None:
            self._finish(recorder)
            if index in recomputed and self._faithful.get(index, True):
                recorder.stage = _Stage(index)

        try:
            with saved_tensors_hooks(recorder.pack, _Saved.unpack):
                yield start
            self._finish(recorder)
        finally:
            recorder.stage = None

    def _finish(self, recorder: "_Recorder") -> None:
        stage, recorder.stage = recorder.stage, None
        if stage is None:
            return
        with disable_torch_function():
            stage.finish()
            # A trace has no values to compare, but it also has no code that could bypass the dispatcher.
            if stage.index not in self._faithful and all(type(each.tensor) is Tensor for each in stage.saved):
                self._faithful[stage.index] = faithful = stage.replays_faithfully()
                if not faithful:
                    message = "stage %d keeps its activations: replaying its torch operators does not reproduce them"
                    log.warning(message, stage.index)
                    return
            for each in stage.saved:
                each.tensor, each.stage = None, stage


class _Saved:
    """A tensor that autograd has saved for the backward pass."""

    def __init__(self, tensor: Tensor) -> None:
        # An operator's own result would form a reference cycle with its node, unless it is detached.
        self.tensor: Tensor | None = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = version(tensor)
        self.value: Value | None = None
        self.stage: _Stage | None = None

    def unpack(self) -> Tensor:
        if self.stage:
            self.stage.restore()
        assert self.tensor is not None
        if version(self.tensor) != self.version:  # Autograd leaves this check to the hooks.
            raise RuntimeError(
                f"a tensor of shape {tuple(self.tensor.shape)} that is needed for gradient computation has been "
                "modified by an inplace operation"
            )
        return self.tensor


class _Stage:
    def __init__(self, index: int) -> None:
        self.index = index
        self.tape = Tape()
        self.saved = WeakSet[_Saved]()
        """The saved tensors that the tape can compute. Autograd owns them, and frees each once it has used it."""

    def finish(self) -> None:
        for each in list(self.saved):
            assert each.value is not None
            assert each.tensor is not None
            if version(each.tensor) != each.version or not self.tape.can_replay(each.value, each.tensor):
                self.saved.remove(each)
        self.tape.finish([each.value for each in self.saved if each.value])

    def replays_faithfully(self) -> bool:
        originals = {each.value: each.tensor for each in self.saved if each.tensor is not None}
        with _replaying():
            return all(_is_close(x, originals[value]) for value, x in self.tape.replay() if value in originals)

    def restore(self) -> None:
        wanted = {each.value for each in self.saved}
        with _replaying():
            tensors = {value: tensor for value, tensor in self.tape.replay() if value in wanted}
        for each in self.saved:
            assert each.value is not None
            each.tensor, each.version, each.stage = tensors[each.value], version(tensors[each.value]), None


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.stage: _Stage | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with disable_torch_function():
            written = written_tensors(func, args, kwargs)
            if self.stage:
                return self.stage.tape.run(func, args, kwargs, written)
            for tensor in written:
                copy_on_write(tensor)
            return func(*args, **kwargs)

    def pack(self, tensor: Tensor) -> _Saved:
        stage, self.stage = self.stage, None
        with disable_torch_function():
            saved = _Saved(tensor)
            if stage and (value := stage.tape.value_of(tensor)):
                saved.value, saved.tensor = value, tensor.detach()
                stage.saved.add(saved)
        self.stage = stage
        return saved


@contextmanager
def _replaying() -> Iterator[None]:
    """The tape already has autocast's casts. It needs grad mode, without which oneDNN's LSTM omits its workspace."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    with (
        disable_torch_function(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(accelerator.type if accelerator else "cpu", enabled=False),
    ):
        yield


def _is_close(replayed: Tensor, original: Tensor) -> bool:
    if replayed.shape != original.shape:
        return False
    if original.dtype == torch.uint8 or torch.equal(replayed, original):
        return True  # Kernels save their workspaces as bytes, of which some are never written.
    first, second = (tensor.real.float().nan_to_num(0, 0, 0) for tensor in (replayed, original))
    return bool((first - second).norm() <= _TOLERANCE * second.norm())
