"""`tensorflow.python.ipu` and `keras.ipu`, from `treadle.ipu`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle import ipu
from treadle.compat.dataset import Dataset
from treadle.compat.names import export, find, provide, provide_from
from treadle.compat.tensors import convert
from treadle.ipu.options import check_hints

_IPU = "tensorflow.python.ipu"

for _module in (ipu.config, ipu.ipu_outfeed_queue, ipu.ipu_strategy, ipu.utils):
    provide_from(_module, _module.__all__, f"{_IPU}.{_module.__name__.rpartition('.')[2]}")
provide_from(ipu.config, ("DeviceConnectionType", "SelectionOrder"), f"{_IPU}.utils")
provide(ipu.config.IPUConfig.configure_ipu_system, f"{_IPU}.config.configure_ipu_system")
provide(lambda: False, f"{_IPU}.utils.running_on_ipu_model")
provide_from(ipu, ("PipelineSchedule", "RecomputationMode"), f"{_IPU}.ops.pipelining_ops")
provide(find(f"{_IPU}.ops.pipelining_ops"), f"{_IPU}.pipelining_ops")
provide_from(
    ipu,
    ["GradientAccumulationReductionMethod"],
    *(f"{_IPU}.{module}" for module in ("gradient_accumulation", "optimizers.gradient_accumulation_optimizer")),
)
provide_from(ipu, ("ALSOptimizer", "PipelineStage", "ReplicatedMetricReductionMethod"), "keras.ipu", f"{_IPU}.keras")
provide(ipu.ALSOptimizer, "keras.ipu.optimizers.ALSOptimizer")


@export(f"{_IPU}.ops.pipelining_ops.PipelineStageOptions")
@dataclass
class PipelineStageOptions:
    """It goes into arguments that are hardware hints."""

    convolution_options: Any = None
    matmul_options: Any = None
    slice_options: Any = None


@export(f"{_IPU}.ipu_infeed_queue.IPUInfeedQueue", f"{_IPU}.ipu_infeed_queue.IPUIterator")
class IPUInfeedQueue:
    initializer = None
    """Scripts read this to start the queue, which needs no starting here."""

    def __init__(self, dataset: Dataset, **hints: Any) -> None:
        check_hints("IPUInfeedQueue", hints)
        self._elements = iter(dataset)

    def __iter__(self) -> "IPUInfeedQueue":
        return self

    def __next__(self) -> Any:
        return next(self._elements)

    def get_next(self) -> Any:
        return self._elements.get_next()


@export(f"{_IPU}.loops.repeat")
def repeat(n: Any, body: Callable[..., Any], inputs: Any = None, infeed_queue: IPUInfeedQueue | None = None) -> Any:
    """Call `body` with the loop's values and then the infeed's. It returns the next values."""
    values = [convert(value) for value in _listed(inputs)]
    for _ in range(int(n)):
        fed = None if infeed_queue is None else infeed_queue.get_next()
        result = body(*values, **fed) if isinstance(fed, Mapping) else body(*values, *_listed(fed))
        # Scripts also return operations, such as an enqueue, which are None here.
        values = [value for value in _listed(result) if value is not None][: len(values)]
    return values[0] if len(values) == 1 else values


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, (list, tuple)) else [values]
