"""Anchors, the tensors that `Session.run` returns: their array shapes, and copying values into the user's arrays."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from popart.dataflow import BatchCounts, DataFlow
from popart.errors import popart_runtime_error
from popart.stepio import PyStepIO, PyStepIOCallback, check_buffer
from popart.tensor_info import TensorInfo
from treadle.engine.core import Tensors
from treadle.engine.data import Mode, Outfeed
from treadle.errors import did_you_mean

_ONCE_PER_RUN = ("last", "sum")


class Anchors:
    def __init__(self, flow: DataFlow, infos: Mapping[str, TensorInfo], counts: BatchCounts) -> None:
        self.infos, self.counts = infos, counts
        self.modes = {name: flow.art(name).mode for name in flow.anchors()}
        self._leading = {name: _returned_counts(mode, counts) for name, mode in self.modes.items()}

    def zeros(self) -> dict[str, np.ndarray]:
        return {
            name: np.zeros([*self._leading[name].visible_axes().values(), *info.shape()], info.numpy)
            for name, info in self.infos.items()
        }

    def check(self, stepio: PyStepIO) -> None:
        for name in stepio.outputs:
            if name not in self.infos:
                raise popart_runtime_error(f"{name!r} is not an anchor of this session{did_you_mean(name, self.infos)}")
        for name, info in self.infos.items():
            if name not in stepio.outputs:
                raise popart_runtime_error(f"the anchor {name!r} has no array; initAnchorArrays makes them")
            counts = self._leading[name] if stepio.checked else None
            check_buffer(stepio.outputs[name], f"the anchor {name!r}", info, counts, output=True)


class AnchorCollector:
    """Collects one run's anchors: those in `sources` from each micro-batch, and the others after each weight update."""

    def __init__(
        self, anchors: Anchors, sources: Mapping[str, str], stepio: PyStepIO | PyStepIOCallback | None
    ) -> None:
        self._anchors, self._stepio = anchors, stepio
        modes, replicas = {} if stepio is None else anchors.modes, anchors.counts.replicas
        self.per_update = [name for name in modes if name not in sources]
        # Deliver to callbacks after every step, because the user's next input may wait for this output.
        after_step = self._deliver_steps if isinstance(stepio, PyStepIOCallback) else None
        per_pass = {name: sources[name] for name in modes if name in sources}
        self.passes = _AnchorOutfeed(per_pass, modes, replicas, after_step)
        self._updates = _AnchorOutfeed({name: name for name in self.per_update}, modes, replicas, after_step)

    def add_update(self, tensors: Tensors) -> None:
        counts = self._anchors.counts
        for _ in range(counts.accumulation):
            self._updates.add_step({name: [tensor] * counts.replicas for name, tensor in tensors.items()})

    def finish(self) -> None:
        for outfeed in (self.passes, self._updates):
            self._deliver(outfeed.drain())

    def _deliver_steps(self, outfeed: Outfeed) -> None:
        self._deliver(outfeed.drain([name for name, mode in outfeed.modes.items() if mode not in _ONCE_PER_RUN]))

    def _deliver(self, drained: Tensors) -> None:
        for name, tensor in drained.items():
            info, values = self._anchors.infos[name], tensor.numpy()
            if not len(values):
                continue
            shape = list(values.shape[1 if self._anchors.modes[name] in _ONCE_PER_RUN else 2 :])
            if shape != info.shape():
                raise popart_runtime_error(f"the shape of {name!r} changed from {info.shape()} to {shape}")
            if isinstance(self._stepio, PyStepIO):
                _fill(self._stepio.outputs[name], values)
            elif self._stepio is not None and values.size:
                for value in values.reshape(-1, *shape):
                    array = self._stepio.output_callback(name)
                    check_buffer(array, f"the anchor {name!r}", info, output=True)
                    _fill(array, value)
                    self._stepio.output_complete_callback(name)


class _AnchorOutfeed(Outfeed):
    """An `Outfeed` keyed by anchor id. `sources` maps each anchor id to the program output that holds its value."""

    def __init__(
        self,
        sources: Mapping[str, str],
        modes: Mapping[str, Mode],
        replicas: int,
        after_step: Callable[[Outfeed], None] | None,
    ) -> None:
        super().__init__({name: modes[name] for name in sources}, replicas)
        self._sources, self._after_step = sources, after_step
        self.names = list(dict.fromkeys(sources.values()))

    def add_step(self, named: Mapping[str, Sequence[Tensor]], *, copy: bool = True) -> None:
        super().add_step({name: named[source] for name, source in self._sources.items()}, copy=copy)
        if self._after_step:
            self._after_step(self)


def _returned_counts(mode: Mode, counts: BatchCounts) -> BatchCounts:
    """Return the leading axes of an anchor's array, which depend on its return type `mode`."""
    if isinstance(mode, int):
        return counts._replace(batches=counts.batches // mode)
    return BatchCounts(replicas=counts.replicas) if mode in _ONCE_PER_RUN else counts


def _fill(array: np.ndarray, values: np.ndarray) -> None:
    count = min(array.size, values.size)
    array.reshape(-1)[:count] = values.reshape(-1)[:count]
