"""Runs the passes of an update when the stages are on several processes."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile import Compiler, PartitionedGraphCache, guards
from treadle.engine.core import pytree, with_retries
from treadle.engine.distributed import FlatBuffer, Mesh, TensorSpec
from treadle.engine.pipelining.ownership import Ownership
from treadle.engine.pipelining.shape_inference import infer_shapes
from treadle.engine.pipelining.stage_group import StageGroup
from treadle.engine.step import Accumulator, ForwardBackward, ModelTensors, PassInput, PassSpec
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
    unused: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For each stage group, the indices of the sent tensors that the loss did not depend on in the last pass."""

    def pack(self, index: int, tensors: Sequence[Tensor | None]) -> Tensor | None:
        if index not in self.buffers:
            return None
        is_none = [tensor is None for tensor in tensors]
        return self.buffers[index].pack([*tensors, torch.tensor(is_none) if any(is_none) else None])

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
        self._graphs = {
            index: PartitionedGraphCache(StageGroup.train, "a pipeline stage", compiler, step.guarded)
            for index, rank in enumerate(self._ranks)
            if rank == mesh.pipeline_rank
        }
        self.local_group_count = len(self._graphs)
        self.ownership = Ownership(mesh, device)
        self._pipelines: list[tuple[object, _Pipeline]] = []
        make_schedule = partial(Schedule, ranks=self._ranks, group=mesh.pipeline_group, device=device)
        self._schedule = lru_cache(_CACHE_SIZE)(make_schedule)
        self._guards: object = None

    @property
    def has_graph(self) -> bool:
        return any(graphs.has_graph for graphs in self._graphs.values())

    def refresh_guards(self) -> None:
        self._guards = guards.snapshot(self._step.guarded())
        for graphs in self._graphs.values():
            graphs.refresh_guards(self._guards)

    def train(
        self, passes: Iterable[PassInput], accumulator: Accumulator, model: ModelTensors, scale: Tensor, spec: PassSpec
    ) -> None:
        def forward(pipeline: _Pipeline, local_index: int, index: int, work: PassInput, message: Tensor) -> Any:
            run = self._graphs[index] if self._mesh.is_full(work.batches) else StageGroup.train
            group, expected_unused = pipeline.local_groups[index], pipeline.unused.get(index, ())
            tensors, received = accumulator.model(work.step, local_index), pipeline.unpack(index - 1, message)[:-1]
            arguments = tensors._replace(state=dict(tensors.state)), work.batches, received, work.key, scale, spec
            (sent, result), expected_backward = with_retries(run, group, *arguments, expected_unused)
            accumulator.add(work, result, local_index)

            def backward(message: Tensor) -> Tensor | None:
                grad_outputs = pipeline.unpack(index, message.clone())  # Cloned, since a gradient may be a view of it.
                # A sent tensor that got no gradient must be detached, not given zeros, because an optimizer skips only
                # weights that have no gradient. So if `unused` is not as expected, rerun the forward pass.
                pipeline.unused[index] = unused = group.exit.unused(grad_outputs[-1]) if group.exit else ()
                run_backward = expected_backward if unused == expected_unused else group.train(*arguments, unused)[1]
                gradients, grad_inputs, named = run_backward(grad_outputs[:-1])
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
            sent, result = with_retries(group.infer, accumulator.model(0), work.batches[0], received, work.key, scored)
            accumulator.add(work, result)
            return pipeline.pack(index, sent), None

        self.refresh_guards()
        self._run("forward", self._chunks(passes, accumulator, model, None), forward)

    def _run(self, kind: str, chunks: _Chunks, forward: Callable[..., Any]) -> None:
        for pipeline, passes in chunks:
            forwards = {
                index: iter([partial(forward, pipeline, local_index, index, work) for work in passes])
                for local_index, index in enumerate(pipeline.local_groups)
            }
            self._schedule(kind, len(passes), tuple(x.nbytes for x in pipeline.buffers.values())).run(forwards)

    def _chunks(
        self, passes: Iterable[PassInput], accumulator: Accumulator, model: ModelTensors, spec: PassSpec | None
    ) -> _Chunks:
        passes = list(passes)
        for work in passes:
            accumulator.sample_targets(work)
        chunks = itertools.groupby(passes, lambda work: self._pipeline_for(work, model, spec))
        return [(pipeline, list(chunk)) for pipeline, chunk in chunks]

    def _pipeline_for(self, work: PassInput, model: ModelTensors, spec: PassSpec | None) -> _Pipeline:
        leaves, treespec = pytree.tree_flatten([batch.inputs for batch in work.batches])
        signature = treespec, [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves], spec, self._guards
        pipeline = next((pipeline for known, pipeline in self._pipelines if known == signature), None)
        if pipeline is None:
            pipeline = self._build_pipeline(work, model, spec)
            self._pipelines = [(signature, pipeline), *self._pipelines[: _CACHE_SIZE - 1]]
        return pipeline

    def _build_pipeline(self, work: PassInput, model: ModelTensors, spec: PassSpec | None) -> _Pipeline:
        self.ownership.move_tensors(model, offload=False)
        info = infer_shapes(self._step, self._stage_ranges, model, work.batches, work.key, spec)
        for name in sorted(info.changed_state) if spec else ():
            if sum(name in names for names in info.uses) > 1:
                raise UnsupportedError(
                    f"stages on different devices share {name}, which the forward pass changes; map them to one device"
                )
        if info.leaked_shape is not None:
            raise UnsupportedError(
                f"a tensor of shape {info.leaked_shape} reaches a later stage or the loss inside an object, "
                "such as a module, which cannot be sent to another process; "
                "return the tensor, alone or in a tuple, list or dict, or move the split"
            )
        for names, rank in zip(info.uses, self._ranks, strict=True):
            self.ownership.record_use(names, rank, training=spec is not None)
        self.ownership.move_tensors(model, offload=True)
        used, ends = frozenset().union(*info.uses), [None, *info.boundaries, None]
        groups = {
            i: StageGroup(self._step, self._stage_ranges[i], ends[i], ends[i + 1], used - info.uses[i])
            for i in self._graphs
        }
        buffers = {}
        for index, boundary in enumerate(info.boundaries):
            none_mask = TensorSpec.contiguous([len(boundary.specs)], torch.bool, self._device.type)
            buffers[index] = FlatBuffer([*boundary.specs, none_mask], self._device)
        return _Pipeline(groups, buffers)
