"""Two processes against DDP, and a pipeline against one process: python -m benchmarks.scaling

Each process has one thread, and a GPU of its own if there are any.
"""

import multiprocessing
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from benchmarks import turns
from benchmarks.contenders import treadle_engine, tuned_pytorch
from benchmarks.training_step import WORKLOADS
from benchmarks.turns import Train

MICRO_BATCHES = 16


def on_two_processes(contender: Callable[[], Train]) -> Train:
    """Run `contender` as rank 0 in this process, and as rank 1 in a new one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]), WORLD_SIZE="2")
    context = multiprocessing.get_context("spawn")
    to_rank_1, to_rank_0 = context.Pipe()
    context.Process(target=_run_rank_1, args=(contender, to_rank_0), daemon=True).start()
    os.environ.update(RANK="0", LOCAL_RANK="0")
    train_rank_0 = contender()

    def train(updates: int) -> None:
        to_rank_1.send(updates)
        train_rank_0(updates)
        to_rank_1.recv()

    return train


def _run_rank_1(contender: Callable[[], Train], connection: Connection) -> None:
    os.environ.update(RANK="1", LOCAL_RANK="1")
    train = contender()
    with suppress(EOFError):
        while True:
            train(connection.recv())
            connection.send(None)


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("--only", choices=("replicas", "pipeline"))
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

    workload = WORKLOADS["cifar_resnet20"]
    treadle = partial(treadle_engine, workload, keep_memory=True)
    contenders = {
        "treadle": partial(treadle, options={"num-replicas": 2}),
        "DDP, our allocator": partial(tuned_pytorch, workload, keep_memory=True, distributed=True),
        "DDP": partial(tuned_pytorch, workload, keep_memory=False, distributed=True),
        "treadle, one norm group": partial(treadle, options={"num-replicas": 2, "dbn-replica-group-size": 2}),
    }
    if arguments.only != "pipeline":
        contenders = {name: partial(on_two_processes, make) for name, make in contenders.items()}
        options = {"batch": 2 * workload.batch, "updates_per_round": 5, "rounds": arguments.rounds}
        turns.compare("cifar_resnet20 on 2 processes", contenders, baseline="DDP, our allocator", **options)

    def accumulating(**options: object) -> Callable[[], Train]:
        return partial(treadle, options={"gradient-accumulation-count": MICRO_BATCHES, **options})

    contenders = {"one process": accumulating()}
    for schedule in ("grouped", "interleaved"):
        split = accumulating(**{"pipeline-stages": 2, "pipeline-schedule": schedule})
        contenders[f"2 stages, {schedule}"] = partial(on_two_processes, split)
    if arguments.only != "replicas":
        options = {"batch": MICRO_BATCHES * workload.batch, "updates_per_round": 1, "rounds": arguments.rounds}
        turns.compare(f"cifar_resnet20 in {MICRO_BATCHES} micro-batches", contenders, baseline="one process", **options)


if __name__ == "__main__":
    main()
