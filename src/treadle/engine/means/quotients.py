"""Recognises a mean that is written out, as in `(losses * mask).sum() / mask.sum()`."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import name_of
from treadle.engine.means.losses import COUNTED_LOSSES

_CASTS = {"to", "float", "double", "type", "type_as", "as_tensor", "clone"}
_ADDITIONS = {"add", "__add__", "__radd__"}
_SCALINGS = {"neg", "__neg__", "mul", "__mul__", "__rmul__"}
_DIVISIONS = {"div", "divide", "true_divide", "__truediv__"}
_MAX_EPSILON = 1e-4


class Quotients:
    """Tracks the scalars that are sums over a whole tensor, and so add up over the parts of a batch."""

    def __init__(self) -> None:
        self._sums = WeakIdKeyDictionary()  # The value says whether it is directly a loss with `reduction="sum"`.
        self._guarded = WeakIdKeyDictionary()  # Maps `count + epsilon` or `count.clamp(min=1)` to `count`.

    def record(self, function: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        """Note a call whose result is a scalar."""
        name, sums = name_of(function), [x for x in args if isinstance(x, Tensor) and x in self._sums]
        numbers = [x for x in (*args, *kwargs.values()) if isinstance(x, (int, float))]
        if function in COUNTED_LOSSES and kwargs.get("reduction") == "sum":
            self._sums[result] = True
        elif name in ("sum", "count_nonzero") and args and args[0].ndim:
            self._sums[result] = False
        elif sums and (name in _CASTS or (name in _SCALINGS and len(sums) + len(numbers) == len(args))):
            self._sums[result] = self._sums[sums[0]] and name in _CASTS
        elif name in _ADDITIONS and len(sums) == 2:
            self._sums[result] = False
        elif sums and len(numbers) == 1 and _guards_against_zero(name, numbers[0], kwargs):
            self._guarded[result] = sums[0]

    def is_summed_loss(self, value: Tensor) -> bool:
        return self._sums.get(value, False)

    def unguarded(self, count: Tensor) -> Tensor:
        """Return a count without its guard against 0, which only the whole batch's count needs."""
        return self._guarded.get(count, count)

    def match(self, function: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor] | None:
        """Return (total, count) if the call divides one sum by another."""
        if len(args) != 2 or kwargs or name_of(function) not in _DIVISIONS:
            return None
        if not all(isinstance(x, Tensor) for x in args):
            return None
        total, count = args[0], self.unguarded(args[1])
        return (total, count) if total in self._sums and count in self._sums and not count.requires_grad else None


def _guards_against_zero(name: str, number: float, kwargs: Any) -> bool:
    if name in _ADDITIONS:
        return 0 <= number <= _MAX_EPSILON
    return name in ("clamp", "clamp_min", "clip") and kwargs.get("max") is None and 0 <= number <= 1
