"""What the passes of one update have given so far. The model sees none of it before the update ends."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.core import Message, MicroBatch, PooledNorm, Tensors, address_of, pytree, sink_at
from treadle.engine.distributed import Group, Mesh, SyncGroup
from treadle.engine.step.forward_backward import ModelTensors, PassResult
from treadle.engine.step.running_stats import RunningStats
from treadle.errors import InputError

ByReplica = dict[str, dict[int, Any]]
"""By name and then by replica, in order."""
_GLIMPSE = 16
"""About how many values of each target the processes of a pipeline compare."""


class PassInput(NamedTuple):
    """What one pass takes."""

    step: int
    """The micro-step, within the update."""
    first: int
    """The replica that `batches` starts with."""
    batches: Sequence[MicroBatch]
    key: Tensor
    sync_group: SyncGroup | None = None


class MicroStepOutput(NamedTuple):
    """The results of a micro-step."""

    named: ByReplica
    messages: list[Message]

    def take(self, names: Sequence[str]) -> dict[str, list[Any]]:
        return {name: list(self.named.pop(name).values()) for name in names if name in self.named}


class Accumulator:
    """`parts` are the runs of stages that this process takes in turn. Each is at a micro-step of its own."""

    def __init__(
        self, model: ModelTensors, pooled_norms: Mapping[str, PooledNorm], replica_group: Group, parts: int = 1
    ) -> None:
        self._model = model
        self.statistics = [RunningStats(model.state, pooled_norms, replica_group) for _ in range(parts)]
        self.gradients: Tensors = {}
        self.metric_state: Tensors = {}
        self.rows: list[MicroStepOutput] = []
        self.samples = 0
        self._glimpses: list[Tensor] = []

    def begin_step(self) -> int:
        self.rows.append(MicroStepOutput({}, []))
        return len(self.rows) - 1

    def model(self, step: int, part: int = 0) -> ModelTensors:
        """Return the tensors that a pass of this micro-step starts from."""
        statistics = self.statistics[part]
        while statistics.steps < step:
            statistics.end_step()
        return ModelTensors(self._model.weights, statistics.state, self._model.metric_state | self.metric_state)

    def add(self, work: PassInput, result: PassResult, part: int = 0) -> None:
        accumulate(self.gradients, result.gradients)
        # All processes of a span have found the same statistics.
        if work.sync_group is None or work.sync_group.before == 0:
            self.statistics[part].add_group(result.new_state, result.moments)
        self.metric_state |= result.new_metric_state
        self.note(work, result.named, result.messages)

    def note(self, work: PassInput, named: Mapping[str, Sequence[Any]], messages: Sequence[Message] = ()) -> None:
        row = self.rows[work.step]
        for name, values in named.items():
            row.named.setdefault(name, {}).update(enumerate(values, work.first))
        row.messages.extend(message._replace(replica=work.first + (message.replica or 0)) for message in messages)

    def glimpse(self, work: PassInput) -> None:
        """Keep some of the targets. A pipeline takes inputs from its first process, and targets from its last."""
        for leaf in pytree.tree_leaves([batch.target for batch in work.batches]):
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                self._glimpses.append(leaf.reshape(-1)[:: leaf.numel() // _GLIMPSE + 1].real.float())

    def end_steps(self) -> None:
        for step in range(min(statistics.steps for statistics in self.statistics), len(self.rows)):
            for part in range(len(self.statistics)):
                self.model(step + 1, part)

    def withhold(self) -> list[ByReplica]:
        """Take out each micro-step's named tensors, so that `share` does not send them."""
        named = [row.named for row in self.rows]
        self.rows = [MicroStepOutput({}, row.messages) for row in self.rows]
        return named

    def share(self, mesh: Mesh) -> None:
        """Add the other processes' samples, named tensors, messages and tallies. Tallies are taken to be sums."""
        if mesh.world.size == 1:
            return
        own = [(named, [(address_of(m.sink), m.replica, m.content) for m in messages]) for named, messages in self.rows]
        seen = torch.cat(self._glimpses or [torch.empty(0)])
        reports = mesh.world.all_gather((self.samples if mesh.device == 0 else 0, own, seen))
        _check_same_data([seen for _, _, seen in reports], mesh.pipeline_group.size)
        self.samples = sum(samples for samples, _, _ in reports)
        self.rows = [
            MicroStepOutput(
                merged([named for named, _ in parts]),
                [Message(sink_at(to), replica, content) for _, sent in parts for to, replica, content in sent],
            )
            for parts in zip(*(rows for _, rows, _ in reports), strict=True)
        ]
        if before := self._model.metric_state:
            gains = mesh.world.all_reduce({name: value - before[name] for name, value in self.metric_state.items()})
            self.metric_state = {name: before[name] + gain for name, gain in gains.items()}


def accumulate(total: Tensors, gradients: Tensors) -> None:
    """Add a pass's gradients to `total`. Not in place: autograd may give two weights the same tensor."""
    for name in list(gradients):
        gradient = gradients.pop(name)
        total[name] = total[name] + gradient if name in total else gradient


def merged(parts: Sequence[ByReplica]) -> ByReplica:
    """Join the processes' named tensors of one micro-step."""
    whole: ByReplica = {}
    for part in parts:
        for name, values in part.items():
            whole.setdefault(name, {}).update(values)
    return whole


def _check_same_data(glimpses: Sequence[Tensor], depth: int) -> None:
    for rank, own in enumerate(glimpses):
        first = glimpses[start := rank - rank % depth]
        # Hosts may round differently.
        if rank != start and not (own.shape == first.shape and own.allclose(first, 1e-3, 1e-3, equal_nan=True)):
            raise InputError(
                f"processes {start} and {rank} are stages of one pipeline, but were given different targets; "
                "seed whatever makes, shuffles or augments the data alike on all processes"
            )
