"""Runs a module's convolutions in channels_last, unless that layout breaks its code, as in `x.view(n, -1)`."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engine.core import RetryPass
from treadle.engine.distributed import active_sync_mode


class ChannelsLast:
    """Retries a failed pass without channels_last. If the retry fails too, its error is raised.

    An error that the model raises itself may be a one-off that has nothing to do with the layout. So after a successful
    retry the pass runs in channels_last once more, and unless it fails again, the first error is raised.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._convolutions = [module for module in modules if isinstance(module, nn.Conv2d)]
        self._retrying = False
        self._unconfirmed: Exception | None = None

    @property
    def may_retry(self) -> bool:
        return bool(self._convolutions)

    @contextmanager
    def around_pass(self) -> Iterator[None]:
        retrying, unconfirmed = self._retrying, self._unconfirmed
        try:
            with ExitStack() as stack:
                for convolution in () if retrying else self._convolutions:
                    stack.enter_context(convolution.register_forward_pre_hook(_to_channels_last))
                yield
        except BaseException as error:
            if not isinstance(error, RetryPass):
                self._retrying, self._unconfirmed = False, None
            raise
        self._retrying = False
        if retrying and unconfirmed:
            raise RetryPass
        if unconfirmed:
            self._unconfirmed = None
            raise unconfirmed
        if retrying:
            self._convolutions = []

    @contextmanager
    def around_forward(self, *, recomputing: bool) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            *_, (origin, _) = traceback.walk_tb(error.__traceback__)
            from_model = origin.f_globals.get("__name__", "").partition(".")[0] != "torch"
            # With batch norm across processes, a retry on one process alone would repeat its collectives.
            unsafe = recomputing or isinstance(error, torch.OutOfMemoryError) or (from_model and active_sync_mode())
            if unsafe or self._retrying or not self._convolutions:
                raise
            self._retrying, self._unconfirmed = True, error if from_model and not self._unconfirmed else None
            raise RetryPass from error


def _to_channels_last(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert a convolution's inputs only. Its weights keep their layout, so the model is unchanged outside a pass."""
    return tuple(
        x.to(memory_format=torch.channels_last) if isinstance(x, Tensor) and x.ndim == 4 else x for x in inputs
    )
