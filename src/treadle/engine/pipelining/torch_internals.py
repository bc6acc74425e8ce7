"""The private parts of torch that `pipelining` uses."""

import traceback

import torch


def raised_by_send_or_recv(error: Exception) -> bool:
    """Return whether an error from one of torch's schedules arose in communication, not in the schedule's own code."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals["__name__"] == torch.distributed.send.__module__ or frame.f_code.co_name == "_wait_batch_p2p"
