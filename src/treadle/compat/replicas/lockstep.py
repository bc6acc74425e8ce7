"""Calls a function once for each replica, on threads that take turns and meet at each collective.

One thread runs at a time: replica 0 up to its next collective, then replica 1, and so on. The calling thread then
combines their values. So results, and the order in which random numbers are drawn, never depend on timing.
"""

import contextvars
import copy
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import optree
import torch
from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.errors import InputError, UnsupportedError

Combine = Callable[[list[Any]], Sequence[Any]]
"""Takes each replica's value, and returns each replica's result."""

_CURRENT: contextvars.ContextVar["Replica | None"] = contextvars.ContextVar("replica", default=None)


class _Request(NamedTuple):
    name: str
    key: Hashable
    value: Any
    combine: Combine | None
    """None once the function has returned."""


class _Cancelled(BaseException):
    """Unwinds a replica after another has failed. A script's `except Exception` does not catch it."""


class Replica:
    def __init__(self, index: int, count: int, run: object, function: Callable[[], Any]) -> None:
        self.index, self.count, self.run = index, count, run
        self.cancelled = False
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._requests: SimpleQueue[_Request | BaseException] = SimpleQueue()
        # These settings are per thread. Keras's lists are stacks of open scopes, which each replica needs for itself.
        settings = {k: copy.copy(v) if type(v) is list else v for k, v in vars(GLOBAL_STATE_TRACKER).items()}
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
        arguments = (self._main, function, settings, gpu)
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
        self._thread.start()

    def collective(self, name: str, value: Any, combine: Combine, key: Hashable = None) -> Any:
        """Wait until every replica has called this with the same `name` and `key`, and return this one's result."""
        self.check(optree.tree_leaves(value))
        self._requests.put(_Request(name, key, value, combine))
        return self._wait()

    def check(self, values: Sequence[Any]) -> None:
        """Refuse a tensor that a later replica made. An earlier one's may be a constant from a layer's `build`."""
        if self.cancelled:
            raise _Cancelled
        for value in values:
            run, index = vars(value).get("_made_by", (None, 0)) if isinstance(value, Tensor) else (None, 0)
            if run is self.run and index > self.index:
                raise UnsupportedError(
                    f"replica {self.index} got a tensor that replica {index} stored in an attribute, a global or a "
                    "list, which the replicas of strategy.run share; return the tensor, or keep it in a tf.Variable"
                )

    def resume(self, reply: Any) -> _Request:
        self._replies.put(reply)
        request = None
        while request is None:
            with suppress(Empty):  # A wait without a timeout misses a Ctrl-C that comes just before it.
                request = self._requests.get(timeout=0.1)
        if isinstance(request, BaseException):
            request.add_note(f"Raised in replica {self.index} of {self.count}.")
            raise request
        return request

    def stop(self) -> None:
        self._replies.put(None)
        self._thread.join()

    def _wait(self) -> Any:
        reply = self._replies.get()
        self.check(())
        return reply

    def _main(self, function: Callable[[], Any], keras_settings: dict[str, Any], gpu: int) -> None:
        _CURRENT.set(self)
        vars(GLOBAL_STATE_TRACKER).update(keras_settings)
        try:
            self._wait()
            # A backward pass may wait in a collective, so it must not run on autograd's shared thread for a GPU.
            with torch.no_grad(), torch.autograd.set_multithreading_enabled(False), torch.cuda.device(gpu):
                with _OwnershipMode(self):
                    result = function()
                self.check(optree.tree_leaves(result))
            self._requests.put(_Request("the end of the function", None, result, None))
        except BaseException as error:
            self._requests.put(error)


class _OwnershipMode(TorchFunctionMode):
    """Marks each new tensor with its replica, so that one which reaches another through Python state is refused."""

    def __init__(self, replica: Replica) -> None:
        super().__init__()
        self._replica = replica

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments: Any = args, kwargs
        self._replica.check(inputs := optree.tree_leaves(arguments))
        result = func(*args, **kwargs or {})
        for output in optree.tree_leaves(result) if func.__name__ != "__get__" else ():
            if isinstance(output, Tensor) and not any(output is given for given in inputs):
                vars(output)["_made_by"] = self._replica.run, self._replica.index
        return result


def current_replica() -> Replica | None:
    return _CURRENT.get()


def running_replica() -> Replica | None:
    """As `current_replica`, but None while Keras infers shapes, which only the first replica to call a layer does."""
    return None if in_symbolic_scope() else _CURRENT.get()


def run_replicas(count: int, function: Callable[[], Any]) -> Any:
    """Return replica 0's result. The first error stops all replicas, and is raised here."""
    run, replicas = object(), []
    try:
        for index in range(count):
            replicas.append(Replica(index, count, run, function))
        replies: Sequence[Any] = [None] * count
        while True:
            requests = [replica.resume(reply) for replica, reply in zip(replicas, replies, strict=True)]
            _check_same(requests)
            if (combine := requests[0].combine) is None:
                return requests[0].value
            with torch.no_grad():
                replies = combine([request.value for request in requests])
    finally:
        for replica in replicas:
            replica.cancelled = True
        for replica in replicas:
            replica.stop()


def _check_same(requests: Sequence[_Request]) -> None:
    first = requests[0]
    for index, request in enumerate(requests):
        if (request.name, request.key) != (first.name, first.key):
            other = request.name + (" with other arguments" if request.name == first.name else "")
            raise InputError(
                f"replica 0 reached {first.name}, but replica {index} reached {other}; "
                "every replica must make the same cross-replica, infeed and outfeed calls, in the same order"
            )
