"""The outfeed: keeps named tensors on the device during an execution, and copies them to the host at its end."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from treadle.engine.core import HALF_DTYPES, Tensors
from treadle.engine.hardware import widest_float
from treadle.errors import InputError, did_you_mean

Mode = str | int
"""Which micro-steps to return: "all", "last", their "sum", or N for every Nth."""


def check_modes(request: Mapping[str, Mode] | Iterable[str], known: Collection[str]) -> dict[str, Mode]:
    """Return the mode of each requested name. Names given without a mode get "all"."""
    names = [request] if isinstance(request, str) else request
    modes: dict[str, Mode] = dict(request) if isinstance(request, Mapping) else dict.fromkeys(names, "all")
    for name, mode in modes.items():
        if name not in known:
            raise InputError(f"the outfeed has no tensor named {name!r}{did_you_mean(name, known)}")
        if mode not in ("all", "last", "sum") and not (type(mode) is int and mode > 0):
            raise InputError(
                f"outfeed mode {mode!r} of {name!r} is not valid; use 'all', 'last', 'sum' or N for every Nth"
            )
    return modes


class Outfeed:
    """Collects one row for each micro-step, with one entry for each replica."""

    def __init__(self, modes: Mapping[str, Mode], replicas: int) -> None:
        self.names = list(modes)
        self.modes = dict(modes)
        self._replicas = replicas
        self._steps = 0
        self._parts: dict[str, list[Tensor]] = {name: [] for name in modes}
        self._rows: dict[str, list[Sequence[Tensor]]] = {name: [] for name in modes}

    def add_step(self, named: Mapping[str, Sequence[Tensor]], *, copy: bool = True) -> None:
        """Add one micro-step's tensors: one for each replica, or fewer if the data ran out.

        They are copied by default, since one may be a view of a weight that is about to change.
        """
        self._steps += 1
        if len(named) > len(self.names) and "loss" in self.modes:
            self._adopt(named)
        for name, mode in self.modes.items():
            if name not in named:
                if name in self.names:
                    raise ValueError(f"the outfeed asks for {name!r}, which the model did not compute")
            elif mode == "all":
                self._rows[name].append([tensor.clone() for tensor in named[name]] if copy else named[name])
            else:
                row = stack(named[name], 0 if mode == "sum" else math.nan, self._replicas)
                self._add(name, row[None][: int(self._steps % mode == 0)] if isinstance(mode, int) else row)

    def add_execution(self, drained: Tensors) -> None:
        """Add one execution's tensors, as returned by `drain` on another `Outfeed` with the same modes."""
        self._adopt(drained)
        for name, part in drained.items():
            self._add(name, part)

    def drain(self, names: Iterable[str] | None = None) -> Tensors:
        """Return and clear the collected tensors, on the host. The default is all names.

        Shapes are [micro-steps, replicas, ...], or [replicas, ...] for "last" and "sum".
        """
        drained = {}
        for name in self.modes if names is None else names:
            parts = self._parts[name]
            if rows := self._rows[name]:
                parts.append(_stack_rows(rows, self._replicas))
                rows.clear()
            drained[name] = join(parts, math.nan).cpu() if parts else torch.empty(0, self._replicas)
            parts.clear()
        return drained

    def _adopt(self, names: Iterable[str]) -> None:
        """Collect names that were not known in advance, such as those of a loss that returns a dict, as for "loss"."""
        for name in names:
            if name not in self.modes:
                self.modes[name], self._parts[name], self._rows[name] = self.modes["loss"], [], []

    def _add(self, name: str, part: Tensor) -> None:
        parts, mode = self._parts[name], self.modes[name]
        if mode == "sum":
            # Sum in float32: adding 1 has no effect beyond 256 in bfloat16, or 2,048 in float16.
            summand = part.float() if part.dtype in HALF_DTYPES else part if part.is_floating_point() else part.long()
            parts[:] = [stack([*parts, summand], 0).sum(0)]
        elif mode == "last":
            parts[:] = [part]
        elif len(part):
            parts.append(part)
        elif not parts:
            parts.append(part.clone())  # Keep one empty part for its shape, in case no Nth micro-step comes.


def stack(tensors: Sequence[Tensor], fill: float = math.nan, length: int | None = None) -> Tensor:
    """Stack along a new first axis of `length`, padding every axis that is too short with `fill`."""
    if len(tensors) == 1 and length in (None, 1):
        return torch.stack([tensors[0]])
    stacked = join([tensor[None] for tensor in tensors], fill)
    return _pad(stacked, (length or len(tensors), *stacked.shape[1:]), fill)


def _stack_rows(rows: Sequence[Sequence[Tensor]], length: int) -> Tensor:
    """Stack to [rows, length, ...], with NaN padding. Full rows of equal shapes need only one copy."""
    tensors = [tensor for row in rows for tensor in row]
    if len(tensors) == len(rows) * length and len({tensor.shape for tensor in tensors}) == 1:
        return torch.stack(tensors).unflatten(0, (len(rows), length))
    return join([stack(row, math.nan, length)[None] for row in rows], math.nan)


def join(parts: Sequence[Tensor], fill: float) -> Tensor:
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(list(parts))
    longest = [max(lengths) for lengths in zip(*(part.shape[1:] for part in parts), strict=True)]
    return torch.cat([_pad(part, (len(part), *longest), fill) for part in parts])


def _pad(tensor: Tensor, shape: tuple[int, ...], fill: float) -> Tensor:
    if tensor.shape == shape:
        return tensor
    dtype = widest_float(tensor.device) if math.isnan(fill) and not tensor.is_floating_point() else tensor.dtype
    padded = torch.full(shape, fill, dtype=dtype, device=tensor.device)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
