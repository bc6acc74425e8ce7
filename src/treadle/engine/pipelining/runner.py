"""Runs the passes of an update when the stages are on several processes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile import Compiler, PartitionedGraphCache
from treadle.engine.core import expand, pytree, with_retries
from treadle.engine.distributed import FlatBuffer, Mesh, TensorSpec
from treadle.engine.pipelining.ownership import Ownership
from treadle.engine.pipelining.partial_run import CannotSplit
from treadle.engine.pipelining.placeholders import Placeholders
from treadle.engine.pipelining.shape_inference import StageInfo, infer_shapes
from treadle.engine.pipelining.stage_group import Backward, ModuleStageGroup, StageGroup
from treadle.engine.pipelining.transcript import TranscriptChannel
from treadle.engine.pipelining.trials import check_split, python_state
from treadle.engine.step import (
    Accumulator,
    ForwardBackward,
    ModelTensors,
    PassInput,
    PassSpec,
    generator_state,
    pass_guards,
    set_generator_state,
)
from treadle.errors import UnsupportedError

_CACHE_SIZE = 8
"""The limit on cached `_Pipeline`s, and on cached schedules, so that ever-changing shapes cannot fill the memory."""


@dataclass(frozen=True, eq=False)
class _Pipeline:
    """The stage groups (runs of consecutive stages on one process) and message layouts for one input signature."""

    local_groups: dict[int, StageGroup]
    """This process's stage groups, by their index in the pipeline."""
    buffers: dict[int, FlatBuffer]
    """Buffer i lays out the messages between stage groups i and i + 1: the tensors, then a mask of which are None."""
    unused: dict[int, tuple[int, ...]]
    """For each stage group, the indices of the sent tensors that the loss did not depend on in the last pass."""

    def pack(self, index: int, tensors: Sequence[Tensor | None]) -> Tensor | None:
        if index not in self.buffers:
            return None
        is_none = [tensor is None for tensor in tensors]
        return self.buffers[index].pack([*tensors, torch.tensor(is_none) if any(is_none) else None])

    def nothing(self, index: int) -> Tensor | None:
        """Return a message in which every tensor is None."""
        return self.pack(index, [None] * (len(self.buffers[index].specs) - 1)) if index in self.buffers else None

    def unpack(self, index: int, message: Tensor) -> list[Tensor]:
        """Return views of `message`, which the schedule overwrites the next time that it runs."""
        if (buffer := self.buffers.get(index)) is None:
            return []
        return [view.to(spec.device_type) for view, spec in zip(buffer.views(message), buffer.specs, strict=True)]


_Chunks = list[tuple[_Pipeline, list[PassInput]]]
"""Consecutive passes with one signature. Each chunk is one run of a schedule, after which the pipeline drains."""


class PipelineRunner:
    def __init__(self, step: ForwardBackward, mesh: Mesh, compiler: Compiler, device: torch.device) -> None:
        from treadle.engine.pipelining.schedules import Schedule  # torch.distributed.pipelining is slow to import.

        self._step, self._mesh, self._device = step, mesh, device
        self._ranks = [rank for rank, _ in itertools.groupby(mesh.layout.stage_ranks)]
        sizes = (len(list(stages)) for _, stages in itertools.groupby(mesh.layout.stage_ranks))
        self._stage_ranges = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        self._pass_guards = pass_guards(step, device)
        self._graphs = {
            index: PartitionedGraphCache(
                StageGroup.train, "a pipeline stage", compiler, self._pass_guards, optional=True
            )
            for index, rank in enumerate(self._ranks)
            if rank == mesh.pipeline_rank
        }
        self.local_group_count = len(self._graphs)
        self.ownership = Ownership(mesh, device)
        self._pipelines: list[tuple[object, _Pipeline]] = []
        make_schedule = partial(Schedule, ranks=self._ranks, group=mesh.pipeline_group, device=device)
        self._schedule = lru_cache(_CACHE_SIZE)(make_schedule)
        self._compiler = compiler
        self._snapshots: list[tuple[int, object]] = []
        self._guards: object = None
        # The rest is for torch modules, whose whole `forward` runs on every process.
        self._transcripts = TranscriptChannel(mesh.pipeline_group, self._ranks)
        self._placeholders = Placeholders(device)
        self._generators: list[Any] = []
        self._refusal: str | None = None
        self._checked = False

    @property
    def has_graph(self) -> bool:
        return any(graphs.has_graph for graphs in self._graphs.values())

    def refresh_guards(self) -> None:
        """Note the model's Python values. If they are new to any process, all of them infer the shapes again."""
        snapshot = self._pass_guards.snapshot()
        serial = next((serial for serial, known in self._snapshots if known == snapshot), None)
        if serial is None:
            serial = self._snapshots[0][0] + 1 if self._snapshots else 0
            self._snapshots = [(serial, snapshot), *self._snapshots[: _CACHE_SIZE - 1]]
        self._guards = self._mesh.pipeline_group.all_gather(serial) if self._step.marked else serial

    def train(
        self, passes: Iterable[PassInput], accumulator: Accumulator, model: ModelTensors, scale: Tensor, spec: PassSpec
    ) -> None:
        def forward(pipeline: _Pipeline, local_index: int, index: int, work: PassInput, message: Tensor) -> Any:
            run = self._graphs[index] if self._mesh.is_full(work.batches) else StageGroup.train
            group, expected_unused = pipeline.local_groups[index], pipeline.unused[index]
            tensors, received = accumulator.model(work.step, local_index), pipeline.unpack(index - 1, message)[:-1]
            tensors = tensors._replace(state=dict(tensors.state))

            def run_forward(transcript: bytes, function: Any = run) -> Any:
                arguments = tensors, work.batches, received, transcript, work.key, scale, spec, expected_unused
                (sent, outgoing, result), run_backward = with_retries(function, group, *arguments)
                return outgoing, (sent, result, run_backward, partial(run_forward, transcript, StageGroup.train))

            if (done := self._between_transcripts(index, run_forward)) is None:
                return pipeline.nothing(index), lambda _: pipeline.nothing(index - 1)
            sent, result, run_backward, rerun = done
            accumulator.add(work, result, local_index)

            def backward(message: Tensor) -> Tensor | None:
                # Cloned, since a gradient may be a view of it.
                *grad_outputs, is_none = pipeline.unpack(index, message.clone()) or [torch.empty(0)]
                # A sent tensor that got no gradient must be detached, not given zeros, because an optimizer skips only
                # weights that have no gradient. A compiled pass has that built in, but is pure, so it can be rerun.
                pipeline.unused[index] = unused = tuple(n for n, none in enumerate(is_none.tolist()) if none)
                if isinstance(run_backward, Backward) or unused != expected_unused:
                    eager = run_backward if isinstance(run_backward, Backward) else rerun()[1][2]
                    gradients, grad_inputs, named = eager(grad_outputs, unused)
                else:
                    gradients, grad_inputs, named = run_backward(grad_outputs)
                accumulator.add_gradients(gradients)
                accumulator.add_named(work, named)
                return pipeline.pack(index - 1, grad_inputs)

            return pipeline.pack(index, sent), backward

        chunks, kind = self._chunks(passes, accumulator, model, spec), self._step.plan.schedule
        # With two stage groups on one process, the order of the replicas' batch-norm all-reduces depends on the chunk
        # sizes. All replicas need the same order, so fall back to "sequential" if their sizes differ.
        if len(self._ranks) > self._mesh.pipeline_group.size:
            sizes = self._mesh.replica_group.all_gather([len(passes) for _, passes in chunks])
            kind = kind if all(other == sizes[0] for other in sizes) else "sequential"
        if kind == "sequential":
            chunks, kind = [(pipeline, [work]) for pipeline, passes in chunks for work in passes], "grouped"
        self._run(kind, chunks, forward)

    def infer(
        self, passes: Iterable[PassInput], accumulator: Accumulator, model: ModelTensors, *, scored: bool
    ) -> None:
        def forward(pipeline: _Pipeline, local_index: int, index: int, work: PassInput, message: Tensor) -> Any:
            group, received = pipeline.local_groups[index], pipeline.unpack(index - 1, message)[:-1]

            def run_forward(transcript: bytes) -> Any:
                arguments = accumulator.model(0), work.batches[0], received, transcript, work.key, scored
                sent, outgoing, result = with_retries(group.infer, *arguments)
                accumulator.add(work, result)
                return outgoing, sent

            sent = self._between_transcripts(index, run_forward)
            return pipeline.nothing(index) if sent is None else pipeline.pack(index, sent), None

        self.refresh_guards()
        self._run("forward", self._chunks(passes, accumulator, model, None), forward)

    def _between_transcripts(self, index: int, run_forward: Callable[[bytes], tuple[bytes, Any]]) -> Any:
        """Call `run_forward` with the previous group's transcript, send on its first result, and return its second.

        After a refusal, return None. The schedule must go on, so that every process can raise the error at its end.
        """
        if not self._step.marked:
            return run_forward(b"")[1]
        incoming, outgoing, result = self._transcripts.receive(index) if index else b"", None, None
        if incoming is not None and self._refusal is None:
            try:
                outgoing, result = run_forward(incoming)
            except CannotSplit as error:
                self._refusal = str(error)
        if index + 1 < len(self._ranks):
            self._transcripts.send(index, outgoing)
        return result

    def _run(self, kind: str, chunks: _Chunks, forward: Callable[..., Any]) -> None:
        # The last group's process has run all of the model's Python, and the others may have had to stop early.
        self._share_generators(self._generators, self._ranks[-1])
        for pipeline, passes in chunks:
            self._run_chunk(kind, pipeline, passes, forward)
        if self._step.marked and self._mesh.world.any(self._refusal is not None):
            refusal, self._refusal, self._pipelines = self._refusal, None, []
            raise CannotSplit(next(filter(None, self._mesh.world.all_gather(refusal))))

    def _run_chunk(self, kind: str, pipeline: _Pipeline, passes: list[PassInput], forward: Callable[..., Any]) -> None:
        # Each of a torch module's groups runs all of its Python. If several are here, they take turns from one start.
        repeats = self._step.marked and self.local_group_count > 1
        start = python_state(self._step.program, self._step.objective) if repeats else None

        def forwards(local_index: int, index: int) -> Iterator[Any]:
            if start and local_index:
                start.restore(parameters=False)
            yield from (partial(forward, pipeline, local_index, index, work) for work in passes)

        schedule = self._schedule(kind, len(passes), tuple(x.nbytes for x in pipeline.buffers.values()))
        schedule.run({index: forwards(local_index, index) for local_index, index in enumerate(pipeline.local_groups)})
        self._transcripts.flush()

    def _share_generators(self, generators: Sequence[Any], source: int) -> None:
        """Give every process the same state of the host generators that the model draws from."""
        if generators:
            self._compiler.wait_for_infeed()  # The data source may draw from them too.
            states = self._mesh.pipeline_group.all_gather(list(map(generator_state, generators)))[source]
            for generator, state in zip(generators, states, strict=True):
                set_generator_state(generator, state)

    def _chunks(
        self, passes: Iterable[PassInput], accumulator: Accumulator, model: ModelTensors, spec: PassSpec | None
    ) -> _Chunks:
        passes = list(passes)
        for work in passes:
            accumulator.sample_targets(work)
        chunks = itertools.groupby(passes, lambda work: self._pipeline_for(work, model, spec))
        return [(pipeline, list(chunk)) for pipeline, chunk in chunks]

    def _pipeline_for(self, work: PassInput, model: ModelTensors, spec: PassSpec | None) -> _Pipeline:
        leaves, treespec = pytree.tree_flatten(expand([batch.inputs for batch in work.batches]))
        signature = treespec, [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves], spec, self._guards
        pipeline = next((pipeline for known, pipeline in self._pipelines if known == signature), None)
        if pipeline is None:
            pipeline = self._build_pipeline(work, model, spec)
            self._pipelines = [(signature, pipeline), *self._pipelines[: _CACHE_SIZE - 1]]
        return pipeline

    def _build_pipeline(self, work: PassInput, model: ModelTensors, spec: PassSpec | None) -> _Pipeline:
        self.ownership.move_tensors(model, offload=False)
        self._compiler.wait_for_infeed()  # Undoing the trial pass must not undo the data source's random draws.
        info = infer_shapes(self._step, self._stage_ranges, model, work.batches, work.key, spec)
        if info.partition:
            self._agree_on(info)
        elif spec and any(len(ranks) > 1 for ranks in self._ranks_by_generator(info).values()):
            raise UnsupportedError(
                "stages on different devices draw from one generator of Python, NumPy or torch, and would repeat each "
                "other's numbers; give each layer a generator of its own, or map the stages to one device"
            )
        for name in sorted(info.changed_state) if spec else ():
            if sum(name in names for names in info.uses) > 1:
                raise UnsupportedError(
                    f"stages on different devices share {name}, which the forward pass changes; map them to one device"
                )
        if info.leaked_shape is not None:
            raise UnsupportedError(
                f"a tensor of shape {info.leaked_shape} reaches a later stage or the loss inside an object, "
                "such as a layer, which cannot be sent to another process; "
                "return the tensor, alone or in a tuple, list or dict, or move the split"
            )
        groups = self._stage_groups(info)
        if info.partition and spec and not self._checked:
            check_split(
                [group for group in groups if isinstance(group, ModuleStageGroup)], model, work.batches, work.key, spec
            )
            self._checked = True
        for names, rank in zip(info.uses, self._ranks, strict=True):
            self.ownership.record_use(names, rank, training=spec is not None)
        self.ownership.move_tensors(model, offload=True)
        buffers, unused = {}, {len(groups) - 1: tuple[int, ...]()}
        for index, boundary in enumerate(info.boundaries):
            none_mask = TensorSpec.contiguous([len(boundary.specs)], torch.bool, self._device.type)
            buffers[index] = FlatBuffer([*boundary.specs, none_mask], self._device)
            unused[index] = tuple(n for n, needed in enumerate(boundary.requires_grad) if not needed)
        return _Pipeline({index: groups[index] for index in self._graphs}, buffers, unused)

    def _stage_groups(self, info: StageInfo) -> list[StageGroup]:
        used, ends, groups = frozenset().union(*info.uses), [None, *info.boundaries, None], list[StageGroup]()
        for index, stages in enumerate(self._stage_ranges):
            foreign = used - info.uses[index]
            if info.partition:
                groups.append(
                    ModuleStageGroup(self._step, stages, None, None, foreign, info.partition, self._placeholders)
                )
            else:
                groups.append(StageGroup(self._step, stages, ends[index], ends[index + 1], foreign))
        return groups

    def _agree_on(self, info: StageInfo) -> None:
        """Take rank 0's findings and generators. The trial passes may have differed, with the data or random draws."""
        assert info.partition
        found = info.boundaries, info.uses, info.changed_state, info.generators
        info.boundaries[:], info.uses, info.changed_state, info.generators = self._mesh.pipeline_group.from_rank_zero(
            lambda: found
        )
        if used := sorted(self._ranks_by_generator(info)):
            generators = python_state(self._step.program, self._step.objective).generators
            new = [generators[n] for n in used if not any(generators[n] is known for known in self._generators)]
            self._share_generators(new, 0)
            self._generators += new

    def _ranks_by_generator(self, info: StageInfo) -> dict[int, set[int]]:
        ranks: dict[int, set[int]] = {}
        for rank, generators in zip(self._ranks, info.generators, strict=True):
            for generator in generators:
                ranks.setdefault(generator, set()).add(rank)
        return ranks
