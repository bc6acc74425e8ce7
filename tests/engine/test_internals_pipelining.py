"""One test for each private name in `pipelining/torch_internals.py`, and for what happens without it."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import schedules
from torch.utils import _python_dispatch

from tests.oracle import micro_batches, sgd
from tests.scale.gloo import one_process_group
from treadle import Plan, Trainer, UnsupportedError
from treadle.engine.core import TorchDispatchMode
from treadle.engine.pipelining import torch_internals
from treadle.engine.pipelining.schedules import Schedule
from treadle.engine.step import disable_dispatch_modes


def test_disable_current_modes():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen = []
    with Recording():
        with disable_dispatch_modes():
            torch.ones(1)
        torch.zeros(1)
    assert seen == [torch.ops.aten.zeros.default]


def test_shape_inference_runs_without_disable_current_modes(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
    trainer, [batch] = Trainer(model, nn.CrossEntropyLoss(), sgd(model), Plan(5)), micro_batches([5], (4,))
    expected = trainer.survey(batch)
    monkeypatch.delattr(_python_dispatch, "_disable_current_modes")
    assert trainer.survey(batch) == expected


def test_wait_batch_p2p():
    with pytest.raises(TypeError) as caught:  # A builtin, like `Work.wait`, adds no frame to the traceback.
        schedules._wait_batch_p2p([SimpleNamespace(wait=len)])
    assert torch_internals.raised_by_send_or_recv(caught.value)


def test_action():
    action = schedules._Action(3, schedules._ComputationType.FORWARD, 5)
    assert (action.stage_index, action.microbatch_index) == (3, 5)


def test_computation_type():
    assert [schedules._ComputationType.from_str(letter).name for letter in "FB"] == ["FORWARD", "FULL_BACKWARD"]


def test_pipeline_schedule_runtime_and_prepare_schedule_with_comms():
    def forward(stage, batch, _):
        def backward(_):
            order.append(f"{stage}B{batch}")
            return message if stage else None

        order.append(f"{stage}F{batch}")
        return None if stage else message, backward

    order, message = [], torch.zeros(64, dtype=torch.uint8)
    with one_process_group() as group:
        schedule = Schedule("grouped", 2, (64,), [0, 0], group, torch.device("cpu"))
        schedule.run({stage: iter([partial(forward, stage, batch) for batch in range(2)]) for stage in range(2)})
    assert order == ["0F0", "0F1", "1F0", "1F1", "1B0", "1B1", "0B0", "0B1"]


@pytest.mark.parametrize(
    "name", ["_PipelineScheduleRuntime", "_Action", "_ComputationType", "_prepare_schedule_with_comms"]
)
def test_without_a_private_name_a_mapping_that_returns_to_a_device_is_refused(name, monkeypatch):
    monkeypatch.delattr(schedules if hasattr(schedules, name) else schedules._PipelineScheduleRuntime, name)
    with pytest.raises(UnsupportedError, match=rf"device_mapping .* \[0, 1, 0\] needs {name}"):
        torch_internals.gpipe_on_any_ranks([], 2, [0, 1, 0])
