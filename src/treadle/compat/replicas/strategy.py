"""`strategy.run` on the replicas that the script selected, and their outfeeds."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import keras
from keras import tree

from treadle.compat.patching import Function, monkeypatch
from treadle.compat.replicas.lockstep import current_replica, run_replicas, running_replica
from treadle.compat.replicas.variables import ReplicaVariables
from treadle.compat.tensors import convert
from treadle.errors import UnsupportedError
from treadle.ipu.config import system
from treadle.ipu.ipu_strategy import IPUStrategy, _as_host_tensor
from treadle.keras.outfeed import OutfeedQueue
from treadle.keras.runner import Runner


@functools.lru_cache(maxsize=1)
def _variables(program: object, count: int) -> ReplicaVariables:
    """An IPU holds one program at a time, and loading another gives all replicas the host's values."""
    return ReplicaVariables(count)


def _program_of(fn: Any) -> object:
    fn = inspect.unwrap(fn)
    return _program_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__code__", id(fn))


@monkeypatch(IPUStrategy, "run")
def _run(run: Function, self: Any, fn: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
    _refuse_in_a_replica("strategy.run")
    if (count := system().devices or 1) == 1:
        _variables.cache_clear()
        return run(self, fn, args, kwargs)

    def call() -> Any:
        # A scope's hook on new models is per thread, and replica 0 is the one that builds what is missing.
        with self.scope() if (replica := current_replica()) and replica.index == 0 else nullcontext():
            return fn(*args, **kwargs or {})

    with self.scope(), _variables(_program_of(fn), count).in_use():
        return tree.map_structure(_as_host_tensor, run_replicas(count, call))


def _refuse_in_a_replica(name: str) -> None:
    if replica := current_replica():
        raise UnsupportedError(f"{name} cannot run in each of {replica.count} replicas; call it outside strategy.run")


def _run_on_the_host(method: Function, *args: Any, **kwargs: Any) -> Any:
    _refuse_in_a_replica(f"`{method.__name__}`")
    _variables.cache_clear()
    return method(*args, **kwargs)


for _owner in (keras.Model, Runner):
    for _method in ("fit", "evaluate", "predict"):
        monkeypatch(_owner, _method)(_run_on_the_host)


@monkeypatch(OutfeedQueue, "enqueue")
def _enqueue(enqueue: Function, self: Any, tensors: Any) -> None:
    if (replica := running_replica()) is None:
        enqueue(self, tensors)
        return

    def receive(contents: list[Any]) -> list[None]:
        self._receive(dict(enumerate(contents)), len(contents))
        return [None] * len(contents)

    content = tree.map_structure(lambda x: convert(x).detach().clone(), tensors)
    shapes = tuple(tensor.shape for tensor in tree.flatten(content))
    replica.collective("an outfeed queue's enqueue", content, receive, (id(self), shapes))


@monkeypatch(OutfeedQueue, "dequeue")
@monkeypatch(OutfeedQueue, "__iter__")
def _read_on_the_host(read: Function, self: Any) -> Any:
    _refuse_in_a_replica("an outfeed queue's dequeue")
    return read(self)
