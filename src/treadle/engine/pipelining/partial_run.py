"""Runs one stage group of a torch module, without tracing it: every process calls the model's own `forward`.

The operators of other groups are skipped, and return placeholders. Where this group starts, the placeholders that it
needs turn into the tensors that the previous group sent. So the model's Python is live on every process.

That is right only if the processes make the same torch calls with the same Python values. Each looks its calls up in
the `Transcript` of the earlier groups, so the last one, which knows every value, vouches for the whole pass. An earlier
process may make further calls, as for logging, if they change nothing.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import Frame, RetryPass, name_of, version
from treadle.engine.pipelining.boundary import Crossing
from treadle.engine.pipelining.calls import CallFollower, Name, digest, generator_of, output_tensors
from treadle.engine.pipelining.placeholders import KnownResults, Placeholders, outline, run_on_dummies
from treadle.engine.pipelining.torch_internals import become
from treadle.engine.pipelining.transcript import Sent, Transcript
from treadle.engine.step import (
    ForwardBackward,
    disable_dispatch_modes,
    disable_torch_function,
    generator_state,
    is_aten,
    is_view,
    operands,
    set_generator_state,
    storage_of,
    written_tensors,
)
from treadle.errors import UnsupportedError

aten = torch.ops.aten
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class CannotSplit(UnsupportedError):
    """A pass has done something that the processes of a pipeline cannot reproduce."""


@dataclass(frozen=True)
class Partition:
    """What a trial pass found about a module's stage groups, for inputs of one shape."""

    groups: Sequence[range]
    crossings: list[Crossing] = field(default_factory=list)
    results: KnownResults = field(default_factory=KnownResults)
    calls: list[int] = field(default_factory=list)


class _Unknowable(BaseException):
    """Ends `forward` where a later group's code needs a value that only a later process will have."""


class PartialRun(CallFollower):
    """One pass of stage group `index`. `received` and `incoming` come from the previous group."""

    def __init__(
        self,
        step: ForwardBackward,
        partition: Partition,
        placeholders: Placeholders,
        index: int,
        frame: Frame,
        received: Sequence[Tensor],
        incoming: bytes,
    ) -> None:
        super().__init__(step, partition.groups, placeholders.written_by[index])
        self.placeholders = placeholders
        self._partition, self._index, self._frame = partition, index, frame
        self._tracing = type(frame.rng.key) is not Tensor
        self._incoming, self._own = Transcript.from_bytes(incoming), Transcript()
        self._own.answers = {call: list(answers) for call, answers in self._incoming.answers.items()}
        flags = [bool(sent and sent.requires_grad) for sent in self._incoming.sent]
        self.leaves = [tensor.detach().requires_grad_(flag) for tensor, flag in zip(received, flags, strict=True)]
        self.sent: list[Tensor] = []
        self._their_calls = set(self._incoming.calls)
        self._positions = {sent.name: position for position, sent in enumerate(self._incoming.sent) if sent}
        self._aliased: list[tuple[Tensor, int]] = []
        self._side_outputs: Any = None
        self._refusal: CannotSplit | None = None
        with disable_torch_function():
            self._weights = WeakIdKeyDictionary({storage_of(weight): True for weight in frame.weights.values()})

    def run(self, inputs: Any, finish: Callable[[Any], Any]) -> Any:
        """Run the model. In the last group, return `finish(output)`."""
        frame, is_last = self._frame, self._index == len(self.groups) - 1
        frame.rng.count = self._incoming.rng_count
        self._pause_means(self._index > 0)
        try:
            with self.following(inputs):
                output = self.step.forward(inputs, frame, self.groups[self._index])
                if self.group < self._index + (not is_last):
                    self._refuse_skipped_group()
                result = self._finish(output, finish) if is_last else None
        except _Unknowable:
            pass
        except Exception as error:
            if isinstance(error, RetryPass) or (self.group == self._index and not self._refusal):
                raise
            # An error in a later group is left for the process that has the real values.
            if self.group < self._index and not self._refusal:
                self._refuse(f"{self.module} needs values that only an earlier process has ({error!r})", error)
        if self._refusal:  # Even if the model has caught it.
            raise self._refusal
        if is_last:
            return result
        frame.named, frame.messages = self._side_outputs
        if self._tracing and self._own.calls != self._partition.calls[: len(self._own.calls)]:
            raise RuntimeError("the model makes other torch calls while it is being traced")
        return None

    def transcript(self) -> bytes:
        return self._own.to_bytes()

    def named(self, tensor: Tensor, name: Name) -> None:
        # A checkpoint around the group's first module saves its arguments before the group starts. So give those their
        # values at their last name, but keep skipping the operators on them.
        if self.group < self._index and (position := self._positions.get(name)) is not None:
            sent = self._incoming.sent[position]
            if sent and sent.lineage == self.lineage[tensor]:
                self._receive(tensor, position)
                self.placeholders.invalidate(tensor)

    def note_call(self, call: int, label: str, *, writes: bool) -> None:
        if self.group < self._index and call not in self._their_calls:
            self._refuse_divergence(f"the call of {label} in {self.module} differs between processes")
        if self.group <= self._index:
            self._own.calls.append(call)
            self._own.writes = digest((self._own.writes, call), id) if writes else self._own.writes

    def is_derived(self, tensor: Tensor) -> bool:
        return super().is_derived(tensor) or tensor in self.placeholders

    def start_group(self, index: int) -> None:
        if self.group <= self._index and index > self.group + 1:
            self._refuse_skipped_group()
        if index == self._index:
            self._begin()
        elif index == self._index + 1:
            self._end()

    def call(self, function: Any, args: Any, kwargs: Any, read: list[Tensor]) -> Any:
        if self.group != self._index and function is Tensor.register_hook:
            args = args[0], lambda _: None  # The hook must run once, on the process that runs this line.
        if self.group != self._index and function == _SET_DATA and self._is_stored(args[0]):
            return None  # A weight must not become a placeholder.
        if not read:
            return function(*args, **kwargs)
        if self.group < self._index:
            return self._next_answer((self.current_call, True), name_of(function))
        with disable_torch_function():
            if self.group > self._index and any(map(self._is_foreign, read)):
                raise _Unknowable
            self._require_valid(read)
        return self._add_answer((self.current_call, True), function(*args, **kwargs))

    def dispatch(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], derived: bool) -> Any:
        if is_view(operator):
            return operator(*args, **kwargs)
        if self.group == self._index:
            self._require_valid(inputs)
        elif derived and (self.group < self._index or not self._may_run_ahead(operator, args, kwargs, inputs)):
            return self._skip(operator, args, kwargs, inputs)
        result = operator(*args, **kwargs)
        for tensor in (*operands(result), *written_tensors(operator, args, kwargs)):
            self.written_by[storage_of(tensor)] = self.group
        if derived and self.group == self._index and _needs_answer(operator, args, kwargs):
            answer = outline(result, inputs)
            if operator is aten._pack_padded_sequence.default:
                answer = answer[0], result[1]  # RNNs read the batch sizes without an operator.
            generator = generator_of(operator, args, kwargs)
            self._add_answer((self.current_call, False), (answer, generator and generator_state(generator)))
        return result

    def _skip(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        generator, device = generator_of(operator, args, kwargs), self.placeholders.device
        if self.group < self._index and _needs_answer(operator, args, kwargs):
            outlined, state = self._next_answer((self.current_call, False), str(operator))
            if generator:
                set_generator_state(generator, state)
        elif _depends_on_values(operator, args):
            raise _Unknowable
        elif generator:
            outlined = run_on_dummies(operator, args, kwargs, generator.device)  # Only to advance the generator.
        else:
            outlined = self._partition.results.predict(operator, args, kwargs, device)
        for tensor in written_tensors(operator, args, kwargs):
            if storage_of(tensor) not in self._weights:
                self.placeholders.invalidate(tensor)
        return self.placeholders.make(outlined, inputs, tracing=self._tracing)

    def _may_run_ahead(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> bool:
        """Return whether to run a later group's operator, as for a mask. Python may branch on its result."""
        if (
            not inputs
            or any(map(self._is_foreign, inputs))
            or torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
        ):
            return False
        return _depends_on_values(operator, args) or not any(tensor.requires_grad for tensor in inputs)

    def _is_stored(self, tensor: Tensor) -> bool:
        with disable_torch_function():
            return storage_of(tensor) in self.stored

    def _is_foreign(self, tensor: Tensor) -> bool:
        return tensor in self.placeholders or storage_of(tensor) in self.stored

    def _begin(self) -> None:
        if self._hash_of_writes() != self._incoming.writes:
            self._refuse_divergence("an earlier stage changes other tensors on one process than on another")
        for position, sent in enumerate(self._incoming.sent):
            if sent and (tensor := self.by_lineage.get(sent.lineage)) is not None:
                self._receive(tensor, position)
                self._aliased += [(tensor, version(tensor))] if position in self._incoming.aliased else []
        self._frame.named, self._frame.messages, self._frame.rng.count = {}, [], self._incoming.rng_count
        self._pause_means(False)

    def _receive(self, tensor: Tensor, position: int) -> None:
        with torch.inference_mode(False), torch.enable_grad():  # The model may be in a block without gradients.
            copy = self.leaves[position].clone()
        self.derived[storage_of(copy)] = True
        become(tensor, copy)

    def _end(self) -> None:
        self._check_aliases()
        crossing, own, found = self._partition.crossings[self._index], self._own, dict[int, Tensor]()
        for position, (name, spec) in enumerate(zip(crossing.names, crossing.specs, strict=True)):
            tensor = self.tensors.get(name)
            fits = (
                tensor is not None
                and tensor in self.lineage
                and (tensor.shape, tensor.dtype) == (spec.shape, spec.dtype)
            )
            if tensor is None or not fits or self._is_foreign(tensor) or any(tensor is x for x in found.values()):
                own.sent.append(None)
                self.sent.append(torch.zeros(spec.shape, dtype=spec.dtype, device=self.placeholders.device))
                continue
            found[position] = tensor
            own.sent.append(
                Sent(self.lineage[tensor], self.names.get(tensor), tensor.requires_grad and self._frame.training)
            )
            with torch.inference_mode(False), torch.set_grad_enabled(self._frame.training):
                self.sent.append(tensor.clone())  # The next layer may work in place.
        sharing = Counter(id(storage_of(tensor)) for tensor in found.values())
        relayed = [tensor for tensor, _ in self._aliased]
        own.aliased = [n for n, x in found.items() if sharing[id(storage_of(x))] > 1 or any(x is y for y in relayed)]
        own.writes, own.rng_count = self._hash_of_writes(), self._frame.rng.count
        self._side_outputs = dict(self._frame.named), list(self._frame.messages)
        self._pause_means(True)

    def _finish(self, output: Any, finish: Callable[[Any], Any]) -> Any:
        with disable_torch_function():
            self._require_valid(output_tensors(output, self._frame))
        result = finish(output)
        with disable_torch_function():
            self._check_aliases()
        return result

    def _check_aliases(self) -> None:
        if any(version(tensor) != before for tensor, before in self._aliased):
            self._refuse("a stage receives two views of one tensor, and changes one in place")

    def _require_valid(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor in self.placeholders:
                self._refuse(
                    f"{self.module} reads a tensor of shape {tuple(tensor.shape)} that another process has computed "
                    "and not sent. It is left from an earlier pass, or its use or its shape depends on the data"
                )

    def _hash_of_writes(self) -> int:
        return digest((self._own.writes, list(map(self.lineage.get, self.step.program.state().values()))), id)

    def _add_answer(self, key: tuple[int, bool], answer: Any) -> Any:
        if self.group == self._index < len(self.groups) - 1:
            with disable_dispatch_modes(), disable_torch_function():
                self._own.answers.setdefault(key, []).append(pickle.dumps(answer))
        return answer

    def _next_answer(self, key: tuple[int, bool], label: str) -> Any:
        if not self._incoming.answers.get(key):
            self._refuse_divergence(f"{self.module} runs {label} on one process and not on another")
        with disable_dispatch_modes(), disable_torch_function():
            return pickle.loads(self._incoming.answers[key].pop(0))

    def _pause_means(self, paused: bool) -> None:
        if self._frame.means:
            self._frame.means.paused = paused

    def _refuse_skipped_group(self) -> NoReturn:
        split = self.marked.splits[self.groups[self.group + 1].start - 1]
        self._refuse(f"this pass did not call {split}, where a process's stages start")

    def _refuse_divergence(self, what: str) -> NoReturn:
        self._refuse(
            f"{what}. It depends on a Python value that they do not share, such as one that is set from a later "
            "stage's tensors or after a branch on them, or a random number from a generator that differs"
        )

    def _refuse(self, reason: str, cause: Exception | None = None) -> NoReturn:
        self._refusal = self._refusal or cannot_split(self.marked.splits, reason)
        raise self._refusal from cause


def cannot_split(splits: Sequence[str], reason: str) -> CannotSplit:
    return CannotSplit(
        f"the model cannot be split across processes at {', '.join(splits)}: {reason}; "
        "move the split, or map these stages to one device"
    )


def _depends_on_values(operator: Any, args: Any) -> bool:
    """Return whether an operator's result has a Python value or a shape that depends on its arguments' values."""
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    tags = getattr(operator, "tags", ())
    tagged = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    return tagged or operator is aten._pack_padded_sequence.default


def _needs_answer(operator: Any, args: Any, kwargs: Any) -> bool:
    return _depends_on_values(operator, args) or not is_aten(operator) or bool(generator_of(operator, args, kwargs))
