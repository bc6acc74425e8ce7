"""Where each anchor's values come from, and how they reach the user's arrays."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from popart import names
from popart.dataflow import DataFlow
from popart.errors import popart_runtime_error
from popart.stepio import PyStepIO, PyStepIOCallback, check_buffer
from popart.tensor_info import TensorInfo
from treadle.engine.frame import Tensors
from treadle.engine.outfeed import Outfeed
from treadle.errors import nearest

_OF_OPTIMIZER = (names.ACCUMULATOR, names.ACCL, names.ACCL1, names.ACCL2, names.ACCL3, names.STEP)
_SCALARS = (names.LOSS_SCALING, names.LEARNING_RATE, names.DECAY_FACTOR)


def subject(anchor: str, tensors: Iterable[str]) -> tuple[str, str]:
    """Split an anchor's id into a reserved prefix, which may be empty, and the rest."""
    if anchor not in tensors:
        for prefix in (names.GRADIENT, names.UPDATED, names.RESTORED, *_OF_OPTIMIZER, *_SCALARS):
            if anchor.startswith(prefix):
                return prefix, anchor.removeprefix(prefix)
    return "", anchor


class Anchors:
    """The layout of a session's anchors."""

    def __init__(self, flow: DataFlow, infos: Mapping[str, TensorInfo], counts: Mapping[str, int]) -> None:
        self.infos = infos
        self.modes = {name: flow.art(name).mode for name in flow.anchors()}
        self.accumulation, self.replicas = counts["accumulationFactor"], counts["replicatedGraphCount"]
        self.counts: dict[str, dict[str, int]] = {}
        for name, mode in self.modes.items():
            steps = {"batchesPerStep": counts["batchesPerStep"] // (mode if isinstance(mode, int) else 1)}
            self.counts[name] = (
                {"replicatedGraphCount": self.replicas} if mode in ("last", "sum") else {**counts, **steps}
            )

    def zeros(self) -> dict[str, np.ndarray]:
        return {
            name: np.zeros([*(count for count in self.counts[name].values() if count > 1), *info.shape()], info.numpy)
            for name, info in self.infos.items()
        }

    def check(self, stepio: PyStepIO) -> None:
        for name in stepio.outputs:
            if name not in self.infos:
                raise popart_runtime_error(f"{name!r} is not an anchor of this session{nearest(name, self.infos)}")
        for name, info in self.infos.items():
            if name not in stepio.outputs:
                raise popart_runtime_error(f"the anchor {name!r} has no array; initAnchorArrays makes them")
            counts = self.counts[name] if stepio.checked else None
            check_buffer(stepio.outputs[name], f"the anchor {name!r}", info, counts, filled=True)


class Collector:
    """Gathers one run's anchors. Those that `sources` names come from the passes, and the rest after each update."""

    def __init__(
        self, anchors: Anchors, sources: Mapping[str, str], stepio: PyStepIO | PyStepIOCallback | None
    ) -> None:
        self._anchors, self._stepio = anchors, stepio
        modes = {} if stepio is None else anchors.modes
        self._sources = {name: source for name, source in sources.items() if name in modes}
        self.passes = _Renaming(self._sources, {name: modes[name] for name in self._sources}, anchors.replicas)
        self.updates = Outfeed({name: mode for name, mode in modes.items() if name not in sources}, anchors.replicas)

    def add_update(self, tensors: Tensors) -> None:
        for _ in range(self._anchors.accumulation):
            self.updates.add_step({name: [tensor] * self._anchors.replicas for name, tensor in tensors.items()})

    def deliver(self, *, final: bool) -> None:
        """Callbacks get their values as they come, since the next inputs may wait for them."""
        stepio = self._stepio
        if stepio is None or not (final or isinstance(stepio, PyStepIOCallback)):
            return
        for outfeed in (self.passes, self.updates):
            ready = [name for name in outfeed.modes if final or outfeed.modes[name] not in ("last", "sum")]
            for name, tensor in outfeed.drain(ready).items():
                info, values = self._anchors.infos[name], tensor.numpy()
                leading = 1 if outfeed.modes[name] in ("last", "sum") else 2
                if values.size and list(values.shape[leading:]) != info.shape():
                    raise popart_runtime_error(
                        f"the shape of {name!r} changed from {info.shape()} to {list(values.shape[leading:])}"
                    )
                if isinstance(stepio, PyStepIO):
                    _fill(stepio.outputs[name], values)
                    continue
                for value in values.reshape(-1, *info.shape()) if values.size else ():
                    array = stepio.output_callback(name)
                    check_buffer(array, f"the anchor {name!r}", info, {}, filled=True)
                    _fill(array, value)
                    stepio.output_complete_callback(name)


class _Renaming(Outfeed):
    """Asks the program for `sources`, and keeps the tensors by anchor."""

    def __init__(self, sources: Mapping[str, str], modes: Mapping[str, Any], replicas: int) -> None:
        super().__init__(modes, replicas)
        self._sources = sources
        self.names = list(dict.fromkeys(sources.values()))

    def add_step(self, named: Mapping[str, Sequence[Tensor]]) -> None:
        super().add_step({name: named[source] for name, source in self._sources.items()})


def _fill(array: np.ndarray, values: np.ndarray) -> None:
    count = min(array.size, values.size)
    array.reshape(-1)[:count] = values.reshape(-1)[:count]
