"""Lets the live processes of a job agree on a key prefix that no earlier attempt has used.

torchrun's store outlives a restart, and still holds the dead processes' addresses. TORCHELASTIC_RESTART_COUNT cannot
tell the attempts apart: each host counts only the failures that it saw itself, and no change of membership.
"""

import time
from datetime import timedelta

from torch.distributed import Store  # type: ignore[attr-defined]

_STARTS = "treadle/starts"
_POLL_SECONDS = 0.05


def agree_on_attempt(store: Store, size: int, timeout: timedelta) -> int:
    """Wait for `size` live processes, and return the number of processes that have ever started, which names them.

    Each process votes for that number, and votes again whenever it rises. A process that has died cannot vote for the
    number that its replacement sets, so only live processes can fill a vote.
    """
    deadline, starts = time.monotonic() + timeout.total_seconds(), store.add(_STARTS, 1)
    votes = store.add(f"{_STARTS}/{starts}", 1)
    while votes < size:
        if time.monotonic() > deadline:
            raise ConnectionError(f"only {votes} of the job's {size} processes have joined it after {timeout}")
        time.sleep(_POLL_SECONDS)
        latest = store.add(_STARTS, 0)
        votes, starts = store.add(f"{_STARTS}/{latest}", int(latest != starts)), latest
    return starts
