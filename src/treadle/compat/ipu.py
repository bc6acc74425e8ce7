"""`tensorflow.python.ipu` and `keras.ipu`, from `treadle.ipu`."""

from collections.abc import Callable, Iterator, Mapping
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
    """Scripts pass this to the `*_poplar_options` arguments, which have no effect."""

    convolution_options: Any = None
    matmul_options: Any = None
    slice_options: Any = None


@export(f"{_IPU}.ipu_infeed_queue.IPUInfeedQueue", f"{_IPU}.ipu_infeed_queue.IPUIterator")
class IPUInfeedQueue(Iterator[Any]):
    initializer = None
    """Graphcore scripts access this attribute to start the queue. Here it does nothing: the queue is always ready."""

    def __init__(self, dataset: Dataset, **hints: Any) -> None:
        check_hints("IPUInfeedQueue", hints)
        self._elements = iter(dataset)
        self._elements.is_infeed = True

    def __next__(self) -> Any:
        return next(self._elements)

    def get_next(self) -> Any:
        return self._elements.get_next()


@export(f"{_IPU}.loops.repeat")
def repeat(n: Any, body: Callable[..., Any], inputs: Any = None, infeed_queue: IPUInfeedQueue | None = None) -> Any:
    """Call `body(*loop_values, *infeed_element)` `n` times. Each call returns the next loop values."""
    values = [convert(value) for value in _as_list(inputs)]
    for _ in range(int(n)):
        element = None if infeed_queue is None else infeed_queue.get_next()
        result = body(*values, **element) if isinstance(element, Mapping) else body(*values, *_as_list(element))
        # In TensorFlow, `body` may also return graph operations, such as an enqueue. Here each is None, so drop it.
        values = [value for value in _as_list(result) if value is not None][: len(values)]
    return values[0] if len(values) == 1 else values


def _as_list(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, (list, tuple)) else [values]
