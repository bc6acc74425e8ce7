"""Accumulates gradients, buffers and outputs over the passes of one update, without touching the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.core import Message, MicroBatch, PooledNorm, Tensors, address_of, sink_at, tensors_in
from treadle.engine.distributed import GradientExchange, Group, Mesh, SyncGroup
from treadle.engine.means import Report, on_host
from treadle.engine.step.forward_backward import ModelTensors, PassResult, with_strides_of
from treadle.engine.step.running_stats import RunningStats
from treadle.errors import InputError

_TARGET_VALUES_COMPARED = 16


class PassInput(NamedTuple):
    step: int
    """The index of the micro-step within the update."""
    first: int
    """The index of the replica that `batches[0]` belongs to."""
    batches: Sequence[MicroBatch]
    key: Tensor
    sync_group: SyncGroup | None = None


class MicroStepOutput(NamedTuple):
    named: dict[str, dict[int, Any]]
    """Outfeed tensors by name, and then by replica."""
    messages: list[Message]

    @classmethod
    def merge(cls, parts: Sequence["MicroStepOutput"]) -> "MicroStepOutput":
        whole = cls({}, [message for part in parts for message in part.messages])
        for part in parts:
            for name, values in part.named.items():
                whole.named.setdefault(name, {}).update(values)
        return whole

    def map_sinks(self, convert: Callable[[Any], Any]) -> "MicroStepOutput":
        return self._replace(messages=[message._replace(sink=convert(message.sink)) for message in self.messages])

    def take(self) -> dict[str, list[Any]]:
        """Remove the outfeed tensors, and return them as a list for each name."""
        return {name: list(self.named.pop(name).values()) for name in list(self.named)}


class Accumulator:
    """Sums an update's passes. It keeps buffers for each of `parts` local stage groups, as their micro-steps differ."""

    def __init__(
        self, model: ModelTensors, pooled_norms: Mapping[str, PooledNorm], replica_group: Group, parts: int = 1
    ) -> None:
        self._model = model
        self.statistics = [RunningStats(model.state, pooled_norms, replica_group) for _ in range(parts)]
        self.gradients: Tensors = {}
        self.exchanged: Tensors = {}
        """The gradients that a `GradientExchange` has already summed over the processes."""
        self.new_state: Tensors = {}
        self.metric_state: Tensors = {}
        self.local_named: list[MicroStepOutput] = []
        self.outputs: list[MicroStepOutput] = []
        self.samples = 0
        self.counts: list[Report] = []
        """After `gather`, those of all processes' passes."""
        self._target_samples: list[Tensor] = []

    def begin_step(self) -> int:
        self.outputs.append(MicroStepOutput({}, []))
        return len(self.outputs) - 1

    def model(self, step: int, part: int = 0) -> ModelTensors:
        """Return the tensors that a pass of this micro-step starts from."""
        statistics = self.statistics[part]
        while statistics.steps < step:
            statistics.end_step()
        return ModelTensors(self._model.weights, statistics.state, self._model.metric_state | self.metric_state)

    def add(self, work: PassInput, result: PassResult, part: int = 0) -> None:
        self.add_gradients(result.gradients)
        # All processes of a sync group have the same statistics, so only the first one counts them.
        if work.sync_group is None or work.sync_group.sample_offset == 0:
            self.statistics[part].add_group(result.new_state, result.moments)
        self.counts += result.counts
        self.metric_state |= result.new_metric_state
        self.add_named(work, result.named, result.messages)

    def add_gradients(self, gradients: Tensors) -> None:
        """Pop each gradient and add it to its sum, out of place because autograd may give two weights one tensor."""
        for name in list(gradients):
            gradient = gradients.pop(name)
            self.gradients[name] = self.gradients[name] + gradient if name in self.gradients else gradient

    def send(self, exchange: GradientExchange, name: str, gradient: Tensor) -> None:
        """A `GradientSink`. It passes a gradient on with those of earlier passes, or keeps it if it is not accepted."""
        if not exchange.sharded or not exchange.accepts(gradient):
            gradient = with_strides_of(self._model.weights[name], gradient)
        self.add_gradients({name: gradient})
        if exchange.accepts(self.gradients[name]):
            exchange.add(name, self.gradients.pop(name))

    def add_named(self, work: PassInput, named: Mapping[str, Sequence[Any]], messages: Sequence[Message] = ()) -> None:
        output = self.outputs[work.step]
        for name, values in named.items():
            output.named.setdefault(name, {}).update(enumerate(values, work.first))
        output.messages.extend(message._replace(replica=work.first + (message.replica or 0)) for message in messages)

    def sample_targets(self, work: PassInput) -> None:
        """Keep a few target values, to check that all processes of a pipeline were given the same data."""
        for target in tensors_in([batch.target for batch in work.batches]):
            if target.layout == torch.strided:
                stride = target.numel() // _TARGET_VALUES_COMPARED + 1
                self._target_samples.append(target.reshape(-1)[::stride].real.float())

    def finish(self, mesh: Mesh, *, gather_named: bool) -> None:
        """Set `new_state`, and `gather`. Without `gather_named`, the outfeed tensors move to `local_named`."""
        self.new_state = self._final_state()
        if not gather_named:
            self.local_named = [MicroStepOutput(output.named, []) for output in self.outputs]
            self.outputs = [MicroStepOutput({}, output.messages) for output in self.outputs]
        self.gather(mesh)

    def _final_state(self) -> Tensors:
        """End each micro-step that `statistics` has not yet ended, and return the buffers that the update changed."""
        for step in range(min(statistics.steps for statistics in self.statistics), len(self.outputs)):
            for part in range(len(self.statistics)):
                self.model(step + 1, part)
        finals = (item for statistics in self.statistics for item in statistics.final().items())
        return {name: value for name, value in finals if value is not self._model.state[name]}

    def gather(self, mesh: Mesh) -> None:
        """Merge in the other processes' samples, counts, outfeed tensors and messages, and sum their metric state."""
        if mesh.world.size == 1:
            return
        self.counts = on_host(self.counts)
        local = [output.map_sinks(address_of) for output in self.outputs]  # Send each callback's id, not the object.
        targets = torch.cat(self._target_samples or [torch.empty(0)])
        reports = mesh.world.all_gather((self.samples if mesh.pipeline_rank == 0 else 0, local, targets, self.counts))
        _check_same_data([targets for _, _, targets, _ in reports], mesh.pipeline_group.size)
        self.samples = sum(samples for samples, *_ in reports)
        self.counts = [count for *_, counts in reports for count in counts]
        steps = zip(*(outputs for _, outputs, *_ in reports), strict=True)
        self.outputs = [MicroStepOutput.merge(parts).map_sinks(sink_at) for parts in steps]
        if before := self._model.metric_state:
            increments = {name: value - before[name] for name, value in self.metric_state.items()}
            totals = mesh.world.all_reduce(increments)
            self.metric_state = {name: before[name] + total for name, total in totals.items()}


def _check_same_data(target_samples: Sequence[Tensor], depth: int) -> None:
    for rank, local in enumerate(target_samples):
        first = target_samples[start := rank - rank % depth]
        # Compare with a tolerance, because hosts may round differently.
        if rank != start and not (local.shape == first.shape and local.allclose(first, 1e-3, 1e-3, equal_nan=True)):
            raise InputError(
                f"processes {start} and {rank} are stages of one pipeline, but were given different targets; "
                "seed whatever makes, shuffles or augments the data alike on all processes"
            )
