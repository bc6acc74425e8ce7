"""Guards: what must stay the same for a graph to be reused, because tracing bakes Python values into it.

Stock code is guarded by a snapshot of its attributes (`stock.py`), and other torch code by Dynamo (`dynamo.py`).
Whatever neither can guard runs uncompiled.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.engine.compile.dynamo import Impure, Proof
from treadle.engine.compile.stock import Snapshot
from treadle.engine.compile.torch_internals import pytree, refresh_rnn_weights
from treadle.engine.compile.tracing import empty_like_strided, flatten_with_signature
from treadle.engine.core import Guarded, MicroBatch

UserCode = Callable[[], Sequence[Tensor]]
_MAX_PROOFS = 8


class Guard(NamedTuple):
    """The Python values that a function reads now."""

    key: object
    """Equal for two guards if a graph that was traced under one is right under the other."""
    text: str
    """Describes the values in a way that is the same in a resumed run."""
    holds: Callable[[], bool]
    """Returns whether the values are still these."""
    user_code: bool = False
    """Whether the function runs user code, which may read values that the engine changes, such as the update count."""


def is_stock(guarded: Iterable[Guarded]) -> bool:
    return not Snapshot(guarded).unknown


class StockGuards:
    """Guards a function that reads only the objects that `guarded` returns, and is compiled only if they are stock."""

    def __init__(self, guarded: Callable[[], Iterable[Guarded]] = list) -> None:
        self._guarded = guarded
        self._snapshot: Snapshot | None = None

    def snapshot(self) -> Snapshot:
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = Snapshot(self._guarded())
        return self._snapshot

    def capture(self, batches: Sequence[MicroBatch], before_tracing: Callable[[], object]) -> Guard:
        """Return the guard for a call with micro-batches like these, or raise `Impure`."""
        snapshot = self.snapshot()
        if snapshot.unknown:
            raise Impure(f"it has custom code, which may read any Python value: {snapshot.unknown}")
        key = snapshot, _global_state()
        return Guard(key, snapshot.text, lambda: snapshot.is_current() or self.snapshot() == snapshot)


class PassGuards(StockGuards):
    """Guards a pass. If only its loss or a metric is user code, Dynamo traces only those.

    Args:
        whole: Returns the model, loss and metrics as one function of these micro-batches, if Dynamo can trace them.
        scores_only: The same for the loss and metrics alone, on an output of the right shape.
    """

    def __init__(
        self,
        model: Callable[[], Iterable[Guarded]],
        objective: Callable[[], Iterable[Guarded]],
        whole: Callable[[Sequence[MicroBatch]], UserCode | None],
        scores_only: Callable[[Sequence[MicroBatch]], UserCode | None],
    ) -> None:
        super().__init__(lambda: [*model(), *objective()])
        self._model = StockGuards(model)
        self._whole, self._scores_only = whole, scores_only
        self._proofs: list[tuple[object, Proof]] = []

    def capture(self, batches: Sequence[MicroBatch], before_tracing: Callable[[], object]) -> Guard:
        if not self.snapshot().unknown:
            return super().capture(batches, before_tracing)
        model = None if self._model.snapshot().unknown else self._model.capture(batches, before_tracing)
        # The proof keeps examples of its own. A graph with symbolic sizes has guards on any branch that sizes decide.
        batches = [MicroBatch(batch.inputs, batch.target, batch.samples) for batch in batches]
        key = model and model.key, flatten_with_signature(batches)[1]
        proof = next((proof for known, proof in self._proofs if known == key), None)
        if proof is None:
            examples = pytree.tree_map_only(Tensor, empty_like_strided, batches)
            if (function := (self._scores_only if model else self._whole)(examples)) is None:
                return super().capture(batches, before_tracing)
            proof = Proof(function)
            self._proofs = [(key, proof), *self._proofs[: _MAX_PROOFS - 1]]
        if (proven := proof.check()) is None:
            before_tracing()
            refresh_rnn_weights(root.holder for root in self._guarded())
            proven = proof.prove()

        def holds() -> bool:
            return (model is None or model.holds()) and proof.check() == proven

        return Guard((model and model.key, proven), (model.text if model else "") + proven.trace.code, holds, True)


def _global_state() -> object:
    """Return the settings that a caller can put around a run."""
    devices = "cpu", "cuda", "mps"
    autocast = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in devices]
    return torch.get_default_dtype(), autocast
