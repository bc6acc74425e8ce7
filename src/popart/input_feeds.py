"""Turns a run's inputs, from arrays, callbacks or synthetic data, into the engine's `Infeed`."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from popart.dataflow import BatchCounts
from popart.enums import SyntheticDataMode
from popart.errors import popart_runtime_error
from popart.model import Model
from popart.stepio import PyStepIO, PyStepIOCallback, check_buffer
from treadle.engine.core import MicroBatch
from treadle.engine.data import Infeed
from treadle.errors import did_you_mean
from treadle.onnx.tensors import to_numpy


class InputFeeds:
    def __init__(self, model: Model, counts: BatchCounts, device: torch.device) -> None:
        self.model, self.counts, self._device = model, counts, device

    def from_arrays(self, stepio: PyStepIO) -> Infeed:
        for name in stepio.inputs:
            if name not in self.model.inputs:
                self._check_initializer(name, stepio.inputs[name])
        streams = [self._micro_batches(name, stepio) for name in self.model.streams]
        return Infeed(zip(*streams, strict=True), _micro_batch, 0) if streams else self.repeating(())

    def from_callbacks(self, stepio: PyStepIOCallback, *, prefetch: bool) -> Infeed:
        return _CallbackInfeed(self, stepio, prefetch=prefetch)

    def synthetic(self, mode: Any) -> list[Tensor]:
        """Return one micro-batch of synthetic inputs."""
        random, batch = np.random.default_rng(0), []
        for name in self.model.streams:
            info = self.model.inputs[name]
            array = np.zeros(info.shape())
            if mode == SyntheticDataMode.RandomNormal:
                array = random.standard_normal(info.shape())
            elif mode == SyntheticDataMode.RandomUniform:
                array = random.random(info.shape()) * (1 if info.torch.is_floating_point else 2)
            batch.append(self.tensor(name, array if info.torch.is_floating_point else np.floor(np.abs(array))))
        return batch

    def repeating(self, batch: Sequence[Tensor]) -> Infeed:
        return Infeed(itertools.repeat(batch, self.counts.total), _micro_batch, 0)

    def tensor(self, name: str, array: Any, leading: Sequence[int] = ()) -> Tensor:
        """Copy an input's array to the device, with `leading` axes before the input's own shape."""
        info = self.model.inputs[name]
        copied = np.array(array, info.numpy, order="C").reshape((*leading, *info.shape()))
        return torch.from_numpy(copied).to(self._device)

    def replicas_sharing(self, name: str) -> int:
        """Return how many replicas get each micro-batch of an input."""
        return self.counts.replicas if name in self.model.broadcast else 1

    def _micro_batches(self, name: str, stepio: PyStepIO) -> Sequence[Tensor]:
        info, shared = self.model.inputs[name], self.replicas_sharing(name)
        if name not in stepio.inputs:
            raise popart_runtime_error(f"the input {name!r} has no array; it is {info}")
        array, counts = stepio.inputs[name], self.counts._replace(replicas=self.counts.replicas // shared)
        check_buffer(array, f"the input {name!r}", info, counts if stepio.checked else None)
        if not stepio.checked:
            start = stepio.offsets.get(name, 0)
            stepio.offsets[name] = end = start + counts.total * info.nelms()
            array = np.take(array, np.arange(start, end) % array.size)
        rows = self.tensor(name, array, (counts.total,)).unbind()
        return rows if shared == 1 else [row for row in rows for _ in range(shared)]

    def _check_initializer(self, name: str, array: Any) -> None:
        """Initializers are graph inputs too, so users pass arrays for them. Accept only the model's own values."""
        if name not in self.model.initializers:
            raise popart_runtime_error(f"{name!r} is not an input of the model{did_you_mean(name, self.model.inputs)}")
        stored = to_numpy(self.model.initializers[name]).reshape(-1)
        if array.size % max(stored.size, 1) or not np.array_equal(array.reshape(-1), np.resize(stored, array.size)):
            raise popart_runtime_error(
                f"{name!r} is an initializer, so a run cannot feed it other values; "
                "set them with writeWeights and weightsFromHost"
            )


def _micro_batch(inputs: Sequence[Tensor]) -> MicroBatch:
    """Wrap the inputs with a sample count of 1, because PopART has no notion of a sample."""
    return MicroBatch(inputs, None, 1)


class _CallbackInfeed(Infeed):
    """Prefetches inputs from callbacks on a thread. One that returns None is called again when the data is needed."""

    def __init__(self, feeds: InputFeeds, stepio: PyStepIOCallback, *, prefetch: bool) -> None:
        self._feeds, self._stepio = feeds, stepio
        self._demanded, self._closed = 0, False
        self._condition = threading.Condition()
        super().__init__(self._read_all(), _micro_batch, 2 * feeds.counts.replicas if prefetch else 0)

    def __exit__(self, *error: object) -> None:
        with self._condition:
            self._closed = True
            self._condition.notify()
        super().__exit__(*error)

    def _take(self) -> MicroBatch | None:
        with self._condition:
            self._demanded += 1
            self._condition.notify()
        return super()._take()

    def _read_all(self) -> Iterator[list[Tensor]]:
        feeds, latest = self._feeds, {}
        for index in range(feeds.counts.total):
            for name in feeds.model.streams:
                if index % feeds.replicas_sharing(name) == 0:
                    if (array := self._request(name, index)) is None:
                        return
                    check_buffer(array, f"the input {name!r}", feeds.model.inputs[name])
                    latest[name] = feeds.tensor(name, array)
                    self._stepio.input_complete_callback(name)
            yield list(latest.values())

    def _request(self, name: str, index: int) -> Any:
        """Get micro-batch `index` of an input from the callback. Return None only if the run was aborted."""
        if index >= self._demanded and (array := self._stepio.input_callback(name, True)) is not None:
            return array
        with self._condition:
            self._condition.wait_for(lambda: index < self._demanded or self._closed)
            if self._closed:
                return None
        if (array := self._stepio.input_callback(name, False)) is None:
            raise popart_runtime_error(f"the callback gave None for the input {name!r}, but prefetch was False")
        return array
