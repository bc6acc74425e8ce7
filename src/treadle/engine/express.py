"""Compiled updates of a single pass, on a single process.

They have nothing to add up or share, and a ledger's work takes longer than a small model's kernels. Once one has
run, the next on micro-batches of the same form goes straight to the same graphs.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from treadle.engine.compile import Bound, examine
from treadle.engine.core import MicroBatch, restarting, store
from treadle.engine.data import Outfeed
from treadle.engine.optim import Optimizer
from treadle.engine.step import Held, Pass


class Express:
    """Serves one execution, with no loss scale and no 16-bit weights. `train` takes (group, key, scale)."""

    def __init__(self, train: Bound, held: Held, scale: Tensor, optimizer: Optimizer, outfeed: Outfeed) -> None:
        self._train, self._held, self._scale, self._optimizer, self._outfeed = train, held, scale, optimizer, outfeed
        self._form: object = None
        self._idle_key: Tensor | None = None

    def update(self, group: Sequence[MicroBatch], next_key: Callable[[], Tensor]) -> Pass:
        held, graph = self._held, self._train.graph
        tensors, form = examine(group)
        if graph is not None and form == self._form:
            result = graph([*tensors, next_key() if self._idle_key is None else self._idle_key, self._scale])
            self._outfeed.add_step(result.named, fresh=True)
            self._optimizer.step_alike(held.weights, result.gradients)
        else:
            key = next_key()
            result = restarting(self._train, group, key, self._scale)
            self._outfeed.add_step(result.named)
            self._optimizer.step(held.weights, result.gradients, 1.0)
            # Making a key takes a tenth of a small model's update.
            self._form, self._idle_key = form, key if self._train.graph and not self._train.reads[-2] else None
        if result.new_state:
            store(held.state, result.new_state)
        if result.new_tallies:
            store(held.tallies, result.new_tallies)
        return result

    def interrupt(self) -> None:
        """Note that the optimizer is to step by another way."""
        self._form = None
