"""Compiled updates of a single pass, on a single process.

They have nothing to add up or share, and a ledger's work takes longer than a small model's kernels. Once one has
run, the next on micro-batches of the same form goes straight to the same graphs.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from treadle.engine.compile import BoundFunction, flatten_with_signature
from treadle.engine.core import MicroBatch, copy_into, with_retries
from treadle.engine.data import Outfeed
from treadle.engine.optim import Optimizer
from treadle.engine.step import ModelTensors, PassResult


class Express:
    """Serves one execution, with no loss scale and no 16-bit weights. `train` takes (group, key, scale)."""

    def __init__(
        self, train: BoundFunction, model: ModelTensors, scale: Tensor, optimizer: Optimizer, outfeed: Outfeed
    ) -> None:
        self._train, self._model, self._scale, self._optimizer, self._outfeed = train, model, scale, optimizer, outfeed
        self._signature: object = None
        self._idle_key: Tensor | None = None

    def update(self, group: Sequence[MicroBatch], next_key: Callable[[], Tensor]) -> PassResult:
        model, graph = self._model, self._train.graph
        tensors, signature = flatten_with_signature(group)
        if graph is not None and signature == self._signature:
            result = graph([*tensors, next_key() if self._idle_key is None else self._idle_key, self._scale])
            self._outfeed.add_step(result.named, fresh=True)
            self._optimizer.repeat_step(model.weights, result.gradients)
        else:
            key = next_key()
            result = with_retries(self._train, group, key, self._scale)
            self._outfeed.add_step(result.named)
            self._optimizer.step(model.weights, result.gradients, 1.0)
            # Making a key takes a tenth of a small model's update.
            self._signature, self._idle_key = (
                signature,
                key if self._train.graph and not self._train.reads[-2] else None,
            )
        if result.new_state:
            copy_into(model.state, result.new_state)
        if result.new_metric_state:
            copy_into(model.metric_state, result.new_metric_state)
        return result

    def interrupt(self) -> None:
        """Note that the optimizer is to step by another way."""
        self._signature = None
