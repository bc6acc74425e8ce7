"""Undoes the side effects of trial passes, and checks a split torch module against the whole one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine import hardware
from treadle.engine.core import (
    MicroBatch,
    Objective,
    Program,
    Tensors,
    TorchDispatchMode,
    map_tensors,
    with_retries,
)
from treadle.engine.pipelining.partial_run import CannotSplit, cannot_split
from treadle.engine.pipelining.placeholders import Placeholders
from treadle.engine.pipelining.stage_group import ModuleStageGroup
from treadle.engine.step import (
    ModelTensors,
    PassResult,
    PassSpec,
    PythonState,
    disable_dispatch_modes,
    disable_torch_function,
    is_view,
    operands,
    storage_of,
    written_tensors,
)


def python_state(program: Program, objective: Objective) -> PythonState:
    with disable_dispatch_modes():
        return PythonState(each.holder for each in (*program.guarded(), *objective.guarded()))


@contextmanager
def undone(program: Program, objective: Objective) -> Iterator[PythonState]:
    """Undo what the block does to the model's Python values and generators, and to any tensor that it did not make."""
    with disable_dispatch_modes():
        state, writes = python_state(program, objective), _Writes()
        try:
            with writes:
                yield state
        finally:
            writes.undo()
            state.restore()


@contextmanager
def forked_rng(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Restore the GPU's generator, which fused attention and cuDNN's RNNs use. Yield a test of whether they have."""
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        yield lambda: state is not None and not state.equal(torch.cuda.get_rng_state(device))
    finally:
        if state is not None:
            torch.cuda.set_rng_state(state, device)


def check_split(
    groups: Sequence[ModuleStageGroup], model: ModelTensors, batches: Sequence[MicroBatch], key: Tensor, spec: PassSpec
) -> None:
    """Run a training pass whole, and then group by group on this process. Raise unless the results agree."""
    step, spec = groups[0].step, replace(spec, wanted=["loss"], overflow_expected=True)
    assert step.marked
    dtypes = hardware.dtypes(step.plan.precision)
    scale = torch.tensor(1 / sum(batch.samples for batch in batches), dtype=dtypes.data, device=key.device)

    def fresh() -> list[MicroBatch]:
        pairs = (map_tensors(Tensor.clone, (batch.inputs, batch.target)) for batch in batches)
        return [MicroBatch(x, y, batch.samples) for (x, y), batch in zip(pairs, batches, strict=True)]

    def run(group: ModuleStageGroup, received: list[Tensor], transcript: bytes) -> Any:
        group = replace(group, placeholders=Placeholders(key.device))  # Each run stands for a process of its own.
        return with_retries(lambda: group.train(model, fresh(), received, transcript, key, scale, spec, ()))

    def in_groups() -> Tensors:
        """Hold one group's activations at a time, by running each forward again just before its backward pass."""
        messages: list[tuple[list[Tensor], bytes]] = [([], b"")]
        for group in groups[:-1]:
            with undone(step.program, step.objective):
                messages.append(run(group, *messages[-1])[0][:2])
        found: Tensors = {}
        grad_outputs: list[Any] = []
        for group, message in zip(reversed(groups), reversed(messages), strict=True):
            with undone(step.program, step.objective):
                (_, _, result), backward = run(group, *message)
                unused = tuple(index for index, gradient in enumerate(grad_outputs) if gradient is None)
                gradients, grad_outputs, _ = backward(grad_outputs, unused)
            for name, tensor in _compared(result._replace(gradients=gradients)).items():
                found[name] = found[name] + tensor if name in found else tensor
        return found

    with forked_rng(key.device) as drew_on_gpu:
        with undone(step.program, step.objective):
            whole = _compared(with_retries(lambda: step.train(spec, None, *model, fresh(), key, scale)))
        try:
            split = in_groups()
        except CannotSplit:
            raise
        except RuntimeError as error:
            raise cannot_split(step.marked.splits, f"it runs whole, but fails in stages ({error})") from error
        if drew_on_gpu():
            return  # The two runs had different dropout masks.
    if name := _first_difference(split, whole, torch.finfo(dtypes.compute).eps ** 0.5):
        raise cannot_split(step.marked.splits, f"in a trial pass, {name} differs from that of the whole model")


def _compared(result: PassResult) -> Tensors:
    tensors = {"the loss": torch.stack(result.named["loss"])} if result.named else {}
    tensors |= {f"the gradient of {name}": gradient for name, gradient in result.gradients.items()}
    return {name: tensor.cpu().to_dense() for name, tensor in tensors.items()}


def _first_difference(split: Mapping[str, Tensor], whole: Mapping[str, Tensor], tolerance: float) -> str | None:
    """A gradient that should be zero is all rounding error, so the others' size sets a floor."""
    finite = {name: tensor for name, tensor in whole.items() if tensor.isfinite().all()}
    floor = max((float(tensor.norm()) for name, tensor in finite.items() if name != "the loss"), default=0) / 100
    for name in (*finite, *(split.keys() - whole.keys())):
        expected = finite.get(name, torch.zeros(()))
        if not (split.get(name, 0) - expected).norm() <= tolerance * (expected.norm() + floor):
            return name
    return None


class _Writes(TorchDispatchMode):
    """Copies each tensor from outside the block before an operator first changes it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._new = WeakIdKeyDictionary()
        self._originals: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with disable_torch_function():
            for tensor in () if is_view(func) else written_tensors(func, args, kwargs):
                if storage_of(tensor) not in self._new:
                    self._originals.append((tensor.detach(), tensor.detach().clone()))
            result = func(*args, **kwargs)
            old = {id(storage_of(tensor)) for tensor in operands(args, kwargs)}
            self._new.update({storage: True for storage in map(storage_of, operands(result)) if id(storage) not in old})
        return result

    def undo(self) -> None:
        for tensor, original in reversed(self._originals):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(original)
