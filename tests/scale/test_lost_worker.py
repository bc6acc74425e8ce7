"""`WorkerLost` is raised when another process has gone, and never for an error in this one, whatever its text."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.scale.gloo import one_process_group
from treadle import UnsupportedError
from treadle.engine.distributed import collectives
from treadle.engine.distributed.collectives import WorkerLost, detect_lost_worker
from treadle.engine.pipelining.schedules import Schedule

CPU = torch.device("cpu")


@pytest.fixture
def group():
    with one_process_group() as group:
        yield group


def raising(error):
    def function(*_, **__):
        raise error

    return function


@pytest.mark.parametrize(
    ("error", "device_type", "lost"),
    [
        (RuntimeError("any text"), "cpu", True),
        (dist.DistBackendError("any text"), "cuda", True),
        (RuntimeError("gloo does not support this device"), "mps", False),
        (torch.OutOfMemoryError("gloo"), "cuda", False),
        (torch.AcceleratorError("gloo"), "cuda", False),
        (ValueError("gloo"), "cpu", False),
    ],
)
def test_the_type_of_an_error_decides_and_not_its_text(group, error, device_type, lost):
    with pytest.raises(WorkerLost if lost else type(error)), detect_lost_worker(device_type):
        raise error


def test_a_local_mistake_in_a_collective_is_not_a_lost_worker(group):
    class Unpicklable:
        __reduce__ = raising(RuntimeError("cannot pickle a gloo group"))

    group.size = 2  # A group of one would skip the collectives.
    with pytest.raises(RuntimeError, match="cannot pickle"):
        group.all_gather(Unpicklable())
    with pytest.raises(RuntimeError, match="cannot pickle"):
        group.from_rank_zero(Unpicklable)
    with pytest.raises(UnsupportedError, match=r"count has dtype torch\.int16"):
        group.all_reduce({"count": torch.zeros(2, dtype=torch.int16)})


@pytest.mark.parametrize("error", [RuntimeError("gloo"), dist.DistError("gloo"), KeyError("gloo")])
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_schedule_raises_a_stages_error_unchanged(group, error, in_backward):
    forward = (lambda _: (None, raising(error))) if in_backward else raising(error)
    with pytest.raises(type(error)) as caught:
        Schedule("grouped", 1, (), [0], group, CPU).run({0: iter([forward])})
    assert caught.value is error


def test_an_error_of_the_schedule_itself_is_neither_a_lost_worker_nor_an_earlier_error(group, monkeypatch):
    schedule = Schedule("grouped", 1, (), [0], group, CPU)
    with pytest.raises(KeyError):
        schedule.run({0: iter([raising(KeyError())])})
    monkeypatch.setattr(schedule._schedule, "step", raising(RuntimeError("gloo")))
    with pytest.raises(RuntimeError, match="gloo"):
        schedule.run({0: iter([])})


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_every_kind_of_communication_notices_a_process_that_has_gone(tmp_path):
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "cwd": Path(__file__).parents[2]}
    command = ["timeout", "120", sys.executable, "-m", "tests.scale.test_lost_worker", tmp_path / "store"]
    processes = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    assert [process.wait() for process in processes] == [0, 0]


def lose_rank_one(store, rank):
    """Rank 1 exits during its forward pass, while rank 0 waits for the gradient."""
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    world, x = collectives.world_group(), torch.ones(2)

    def forward(_):
        return os._exit(0) if rank else (torch.zeros(64, dtype=torch.uint8), lambda _: None)

    def pipeline():
        Schedule("grouped", 1, (64,), [0, 1], world, CPU).run({rank: iter([forward])})

    for communicate in (
        pipeline,
        pipeline,  # This time the first send fails.
        lambda: world.any(True),
        lambda: world.all_gather(x),
        lambda: world.all_reduce({"x": x}),
        lambda: world.traceable_all_reduce(x),
        lambda: world.broadcast([x], 1),
        lambda: world.from_rank_zero(int),
    ):
        with pytest.raises(WorkerLost, match="process 0 has lost contact"):
            communicate()


if __name__ == "__main__":
    lose_rank_one(sys.argv[1], int(sys.argv[2]))
