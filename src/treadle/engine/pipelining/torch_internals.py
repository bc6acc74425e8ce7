"""The private parts of torch that `pipelining` uses. Each is looked up when needed, since a new torch may lack it."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.errors import UnsupportedError


def become(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the data and autograd history of `other`, for every Python reference to it. `other` is used up.

    `torch.utils.swap_tensors` does the same, but refuses a tensor that has a view or a weak reference.
    """
    if not hasattr(torch._C, "_swap_tensor_impl"):
        raise UnsupportedError(f"a torch module cannot be split across processes on torch {torch.__version__}")
    torch._C._swap_tensor_impl(tensor, other)
    if type(other) is not Tensor:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, set_proxy_slot

        if mode := get_proxy_mode():
            set_proxy_slot(tensor, mode.tracer, get_proxy_slot(other, mode.tracer))


def raised_by_send_or_recv(error: Exception) -> bool:
    """Return whether an error from one of torch's schedules arose in communication, not in the schedule's own code."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals["__name__"] == torch.distributed.send.__module__ or frame.f_code.co_name == "_wait_batch_p2p"


def gpipe_on_any_ranks(stages: list[Any], micro_batches: int, ranks: Sequence[int], **options: Any) -> Any:
    """Return a GPipe schedule with stage i on `ranks[i]`. A rank with several stages runs them breadth first."""
    from torch.distributed.pipelining import schedules

    try:
        runtime, action, kinds = schedules._PipelineScheduleRuntime, schedules._Action, schedules._ComputationType
        load, forward, backward = runtime._prepare_schedule_with_comms, kinds.FORWARD, kinds.FULL_BACKWARD
    except AttributeError as error:
        raise UnsupportedError(
            f"a device_mapping that visits the devices in the order {list(ranks)} needs {error.name}, which torch "
            f"{torch.__version__} lacks; give each device consecutive stages, starting with device 0"
        ) from None
    actions: dict[int, list[Any]] = {rank: [] for rank in sorted(ranks)}
    for kind, order in ((forward, range(len(ranks))), (backward, reversed(range(len(ranks))))):
        for stage in order:
            actions[ranks[stage]] += [action(stage, kind, index) for index in range(micro_batches)]
    schedule = runtime(stages, micro_batches, **options)
    load(schedule, actions)
    return schedule
