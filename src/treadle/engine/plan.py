"""The batch plan: all that the user states about how a run is carried out."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

from treadle.errors import DimensionError, InputError, join_or

# Each precision's compute and weight dtypes, as names, so that a plan is checked without loading torch.
PRECISIONS = {
    "32.32": ("float32", "float32"),
    "bf16.32": ("bfloat16", "float32"),
    "16.32": ("float16", "float32"),
    "16.16": ("float16", "float16"),
    "64.64": ("float64", "float64"),
}
COMPILE_MODES = ("auto", "on", "off")
REDUCTIONS = ("mean", "sum", "sum_replicas")
SCHEDULES = ("grouped", "interleaved", "sequential")
SHARD_MODES = ("none", "optimizer", "weights")
MAX_REPLICAS = 1 << 20
SUMMED_LOSS = "the loss has reduction='sum', but the plan averages micro-batches; use Plan(reduction='sum')"


@dataclass(frozen=True)
class Plan:
    """How micro-batches become updates.

    A micro-step gives each replica one micro-batch. An update is `accumulation` micro-steps and one
    optimizer step.

    Attributes:
        micro_batch: Samples in one replica's micro-batch.
        accumulation: Micro-steps in an update.
        replicas: Logical replicas. Each process runs its share of them in turn.
        norm_group: Consecutive replicas that share batch-norm statistics. It must divide `replicas`.
        reduction: "mean" averages the gradients over all samples of an update. "sum" adds those of its
            micro-batches. "sum_replicas" adds over the replicas, and averages over the micro-steps.
        precision: `compute.weights`: "32.32", "bf16.32", "16.32", "16.16" or "64.64".
        loss_scale: A factor for the loss, or "dynamic". With either, a non-finite update is skipped.
        stochastic_rounding: Round the updates of 16-bit weights up or down at random, without bias.
        check_numerics: Raise `FloatingPointError` at the layer where a NaN or an infinity begins.
        seed: Seeds dropout and the model's other random numbers. None takes that of `torch.manual_seed`.
        splits: The submodules or Keras layers that start a pipeline stage, in the order that they run.
        stages: In place of `splits`, a number of stages, which are balanced on the first micro-batch.
        recompute: Keep only the inputs of each stage, and run it again for the backward pass.
        schedule: "grouped", "interleaved" or "sequential". In one process all three run the stages in turn.
        device_mapping: A device number for each stage. The default gives each stage its own.
        shard: What the processes split among them, to save memory: "none", "optimizer" (its state and the gradients)
            or "weights" (those too). It changes nothing on one process.
        compile: "on", "off", or "auto" to compile if the run is long enough to gain from it.
        updates_per_execution: Updates between two returns to the caller.
        prefetch: Micro-steps that the infeed reads ahead on its own thread. 0 reads on the caller's.
        overlap_copies: On a GPU, copy micro-batches through pinned memory, on a stream of their own.
        cuda_graphs: On a GPU, replay the compiled pass and optimizer step as CUDA graphs.

    `splits` and the attributes after it change the result by float rounding only.

    Raises:
        DimensionError: A count is out of range, or `norm_group` does not divide `replicas`.
        ValueError: Another value is not one of those above.
    """

    micro_batch: int
    _: KW_ONLY
    accumulation: int = 1
    replicas: int = 1
    norm_group: int = 1
    reduction: str = "mean"
    precision: str = "32.32"
    loss_scale: float | str | None = None
    stochastic_rounding: bool = False
    check_numerics: bool = False
    seed: int | None = None
    splits: Sequence[str] = ()
    stages: int | None = None
    recompute: bool = False
    schedule: str = "grouped"
    device_mapping: Sequence[int] = ()
    shard: str = "none"
    compile: str = "auto"
    updates_per_execution: int = 32
    prefetch: int = 2
    overlap_copies: bool = False
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        for name in ("micro_batch", "accumulation", "replicas", "norm_group", "updates_per_execution"):
            self._check_count(name, least=1)
        self._check_count("prefetch", least=0)
        if self.seed is not None:
            self._check_count("seed", least=0)
        if self.replicas > MAX_REPLICAS:
            raise DimensionError(f"replicas={self.replicas} is above the limit of {MAX_REPLICAS}")
        if self.replicas % self.norm_group:
            raise DimensionError(
                f"norm_group={self.norm_group} does not divide replicas={self.replicas}; "
                f"use {join_or(divisors(self.replicas))}"
            )
        if isinstance(self.schedule, str):
            object.__setattr__(self, "schedule", self.schedule.lower())
        self._check_choice("precision", list(PRECISIONS))
        self._check_choice("compile", COMPILE_MODES)
        self._check_choice("reduction", REDUCTIONS)
        self._check_choice("schedule", SCHEDULES)
        self._check_choice("shard", SHARD_MODES)
        for name in ("stochastic_rounding", "check_numerics", "recompute", "overlap_copies", "cuda_graphs"):
            self._check_choice(name, (False, True))
        scale = self.loss_scale
        if scale not in (None, "dynamic") and (scale is True or not (isinstance(scale, Real) and 0 < scale < math.inf)):
            raise InputError(f"loss_scale={scale!r} is not valid; use a positive number, 'dynamic' or None")
        if self.cuda_graphs and self.compile == "off":
            raise InputError("cuda_graphs=True replays compiled code, but compile='off'; use 'on' or 'auto'")
        self._check_pipeline()

    @property
    def global_batch(self) -> int:
        """Samples in a full update."""
        return self.micro_batch * self.replicas * self.accumulation

    @property
    def stage_count(self) -> int:
        return self.stages or len(self.splits) + 1

    @property
    def averages_micro_batches(self) -> bool:
        return self.reduction == "mean" and self.global_batch > self.micro_batch

    def check_summed_loss(self) -> None:
        """Refuse a loss that sums over samples, if its update would depend on the size of the micro-batches."""
        if self.averages_micro_batches:
            raise InputError(SUMMED_LOSS)

    def _check_count(self, name: str, *, least: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise DimensionError(f"{name}={value!r} is not valid; use a whole number, {least} or more")
        object.__setattr__(self, name, int(value))

    def _check_choice(self, name: str, choices: Sequence[object]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise InputError(f"{name}={value!r} is not supported; use {join_or(map(repr, choices))}")

    def _check_pipeline(self) -> None:
        for name, kind, items in (("splits", str, "names"), ("device_mapping", Integral, "whole numbers")):
            value = getattr(self, name)
            if isinstance(value, str) or not isinstance(value, Sequence) or not all(isinstance(v, kind) for v in value):
                raise InputError(f"{name}={value!r} is not valid; use a list of {items}")
            object.__setattr__(self, name, tuple(value))
        if len(set(self.splits)) < len(self.splits):
            raise InputError(f"splits={list(self.splits)} names a layer twice")
        if self.stages is not None:
            self._check_count("stages", least=1)
            if self.splits and self.stages != len(self.splits) + 1:
                raise DimensionError(f"stages={self.stages}, but splits makes {len(self.splits) + 1}; give one of them")
        # Without `stages` or `splits`, the front end may define the stages, so `ForwardBackward` checks the length.
        stated = self.stages or self.splits
        check_device_mapping(self.device_mapping, self.stage_count if stated else len(self.device_mapping))


def check_device_mapping(mapping: Sequence[int], stages: int) -> None:
    if mapping and len(mapping) != stages:
        raise DimensionError(f"device_mapping={list(mapping)} has {len(mapping)} entries for {stages} stages")
    if set(mapping) != set(range(len(set(mapping)))):
        raise DimensionError(f"device_mapping={list(mapping)} must number its devices from 0, with no gap")


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
