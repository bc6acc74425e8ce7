"""The processes of a job find each other after a restart, whenever the earlier ones died."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from treadle.engine.distributed import was_restarted, world_group
from treadle.engine.distributed.restarts import agree_on_attempt


def attempt(store, size):
    with ThreadPoolExecutor(size) as pool:
        return {*pool.map(lambda _: agree_on_attempt(store, size, timedelta(seconds=60)), range(size))}


def join_and_die(store, size):
    with pytest.raises(ConnectionError, match=f"only 1 of the job's {size} processes have joined"):
        agree_on_attempt(store, size, timedelta(seconds=-1))


def test_each_attempt_agrees_on_a_new_number_after_partial_joins_and_changes_of_size():
    store, numbers = dist.HashStore(), []
    for size, died_waiting in [(3, 0), (3, 1), (3, 2), (2, 0), (4, 3), (4, 0)]:
        for _ in range(died_waiting):
            join_and_die(store, size)
        [number] = attempt(store, size)
        numbers.append(number)
    assert len(set(numbers)) == len(numbers)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_torchrun_restarts_a_job_whose_worker_died_before_joining(tmp_path):
    job = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=2"
    command = ["timeout", "300", sys.executable, "-m", "torch.distributed.run", *job.split(), "-m", __name__, tmp_path]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, cwd=Path(__file__).parents[2], check=True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "0": "[0, 1] False",
        "2": "[0, 1] True",
    }


def worker(folder, restarts, rank):
    """Rank 1 dies after joining the first attempt, and in the second once rank 0 is waiting for it."""
    if (restarts, rank) == (1, 1):
        store = next(dist.rendezvous("env://"))[0]
        store.wait(["rank 0 is joining"])
        os._exit(1)
    if restarts == 1:
        store = next(dist.rendezvous("env://"))[0]
        threading.Timer(1, store.set, ["rank 0 is joining", ""]).start()
    ranks, restarted = world_group().all_gather(rank), was_restarted()
    if rank == 1:
        Path(folder, str(restarts)).write_text(f"{ranks} {restarted}")
        os._exit(restarts == 0)


if __name__ == "__main__":
    # A change of membership restarts the workers without counting, so `was_restarted` must not need the count.
    worker(sys.argv[1], int(os.environ.pop("TORCHELASTIC_RESTART_COUNT")), int(os.environ["RANK"]))
