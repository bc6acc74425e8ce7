"""The geometry of a convolution's or pooling's sliding window: padding, strides and output sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


@dataclass(frozen=True)
class Window:
    """Each field has one value per spatial axis. `before` and `after` are the padding."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(
        cls,
        sizes: Sequence[int],
        kernel: Sequence[int],
        strides: list[int] | None = None,
        dilations: list[int] | None = None,
        pads: list[int] | None = None,
        auto_pad: AutoPad = "NOTSET",
    ) -> "Window":
        rank = len(kernel)
        if not 1 <= rank == len(sizes):
            raise ValueError(f"its window has {rank} axes, for an input with {len(sizes)} after the channels")
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        window = cls(list(kernel), strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
        if not auto_pad.startswith("SAME"):
            return window
        each = zip(sizes, window.strides, window.spans, strict=True)
        totals = [max(0, (size - 1) // step * step + span - size) for size, step, span in each]
        return window.with_padding(totals, auto_pad)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def with_padding(self, totals: Sequence[int], auto_pad: AutoPad) -> "Window":
        """Return the window with each axis's total padding split between its two ends."""
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = (less, more) if "UPPER" in auto_pad else (more, less)
        return replace(self, before=before, after=after)

    def output_sizes(self, sizes: Sequence[int], *, ceil: bool = False) -> list[int]:
        """Return the output's sizes. Rounding up never adds a window that starts in the padding at the end."""
        counts, each = [], zip(sizes, self.strides, self.spans, self.before, self.after, strict=True)
        for size, step, span, before, after in each:
            room = size + before + after - span
            count = (-(-room // step) if ceil else room // step) + 1
            counts.append(count - 1 if ceil and (count - 1) * step >= size + before else count)
        return counts

    def end_padding(self, sizes: Sequence[int], *, ceil: bool) -> list[int]:
        """Return how much end padding the last window of each axis needs. A negative amount crops."""
        each = zip(self.output_sizes(sizes, ceil=ceil), self.strides, self.spans, sizes, self.before, strict=True)
        return [(count - 1) * step + span - size - before for count, step, span, size, before in each]


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes, or crop them by negative amounts."""
    amounts = [amount for side in zip(before[::-1], after[::-1], strict=True) for amount in side]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def torch_kernel(name: str, x: Tensor) -> Any:
    """Return the 1-D, 2-D or 3-D variant of `F.<name>` that suits `x`."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"it has {x.ndim - 2} spatial axes, and 1 to 3 are supported")
    return getattr(F, f"{name}{x.ndim - 2}d")
