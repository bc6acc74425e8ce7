"""The batch plan: all that the user states about how a run is carried out."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

from treadle.errors import DimensionError, InputError, either

# Each precision's compute and weight types, by name, so that a plan is checked without loading torch.
PRECISIONS = {"32.32": ("float32", "float32"), "bf16.32": ("bfloat16", "float32"), "64.64": ("float64", "float64")}
COMPILE_MODES = ("auto", "on", "off")
MAX_REPLICAS = 1 << 20


@dataclass(frozen=True)
class Plan:
    """How micro-batches become updates.

    A micro-step gives each replica one micro-batch. An update is `accumulation` micro-steps and one
    optimizer step, on gradients averaged over all their samples.

    Attributes:
        micro_batch: Samples in one replica's micro-batch.
        accumulation: Micro-steps in an update.
        replicas: Logical replicas. One process runs them in turn.
        norm_group: Consecutive replicas that share batch-norm statistics. It must divide `replicas`.
        precision: `compute.weights`: "32.32", "bf16.32" or "64.64".
        seed: The source of the model's random draws. None takes the seed of `torch.manual_seed`.
        compile: "on", "off", or "auto" to compile when the run is long enough to repay it.
        updates_per_execution: Updates between two returns to the caller.
        prefetch: Micro-steps that the infeed reads ahead on its own thread. 0 reads on the caller's.

    The last three change the result by float rounding only.

    Raises:
        DimensionError: A count is out of range, or `norm_group` does not divide `replicas`.
        ValueError: The precision or the compile mode is unknown.
    """

    micro_batch: int
    _: KW_ONLY
    accumulation: int = 1
    replicas: int = 1
    norm_group: int = 1
    precision: str = "32.32"
    seed: int | None = None
    compile: str = "auto"
    updates_per_execution: int = 32
    prefetch: int = 2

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
                f"use {either(divisors(self.replicas))}"
            )
        for name, choices in (("precision", PRECISIONS), ("compile", COMPILE_MODES)):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name}={value!r} is not supported; use {either(map(repr, choices))}")

    @property
    def global_batch(self) -> int:
        """Samples in a full update."""
        return self.micro_batch * self.replicas * self.accumulation

    def _check_count(self, name: str, *, least: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise DimensionError(f"{name}={value!r} is not valid; use a whole number, {least} or more")
        object.__setattr__(self, name, int(value))


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
