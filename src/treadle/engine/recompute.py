"""Recomputation: a stage keeps its inputs only, and runs again when the backward pass reaches it."""

from typing import Any

from torch.utils.checkpoint import checkpoint

from treadle.engine.frame import Frame
from treadle.engine.program import Stage


def recomputed(stage: Stage, values: Any, frame: Frame) -> Any:
    """The second run has the first one's random draws and state, and what it leaves in its frame is dropped."""
    replay, first = frame.for_replay(), True

    def run() -> Any:
        nonlocal first
        if first:
            first = False
            return stage(values, frame)
        again = replay.for_replay()
        with again.active(), again.draws:
            return stage(values, again)

    # The key is there to tell torch which device's autocast setting the second run needs.
    return checkpoint(lambda _: run(), frame.draws.key, use_reentrant=False, preserve_rng_state=False)
