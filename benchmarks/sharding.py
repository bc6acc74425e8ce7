"""Peak memory of AdamW on 100 million weights in four processes, for each `Plan.shard`: python -m benchmarks.sharding

Each process has one thread. The unsharded job needs about 12 GiB in all.
"""

import argparse
import multiprocessing
import os
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from treadle.engine.plan import SHARD_MODES

PROCESSES, UPDATES, WIDTH = 4, 3, 1024
TARGET = 0.5


def worker(shard: str, folder: str, rank: int) -> tuple[int, float, int, int]:
    """Return the number of weights, the last loss, and the peak bytes after training and after a checkpoint."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    import torch
    from torch import nn

    from treadle import Plan, Trainer
    from treadle.engine.hardware import peak_host_memory

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0, batch_first=True) for _ in range(8)))
    batches = [(torch.randn(2, 16, WIDTH), torch.randn(2, 16, WIDTH)) for _ in range(UPDATES * PROCESSES)]
    optimizer, plan = torch.optim.AdamW(model.parameters(), 1e-4), Plan(2, replicas=PROCESSES, shard=shard)
    trainer = Trainer(model, nn.functional.mse_loss, optimizer, plan, clip_norm=1, device="cpu")
    loss, trained = trainer.run(batches)["loss"][-1].mean().item(), peak_host_memory()
    trainer.save(folder)
    return sum(weight.numel() for weight in model.parameters()), loss, trained, peak_host_memory()


def measure(shard: str) -> list[float]:
    """Return the largest of each of `worker`'s figures."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]), WORLD_SIZE=str(PROCESSES))
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(PROCESSES, context) as pool:
        return [*map(max, zip(*pool.map(partial(worker, shard, folder), range(PROCESSES)), strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHARD_MODES, default=SHARD_MODES)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    peaks = {}
    for shard in arguments.only:
        weights, loss, peaks[shard], saved = measure(shard)
        ratio = f", {peaks[shard] / peaks['none']:.2f} of unsharded" if "none" in peaks else ""
        print(
            f"{shard:10} {weights:,} weights  loss {loss:.6f}  peak {peaks[shard] / 2**20:,.0f} MiB{ratio}  "
            f"with a checkpoint {saved / 2**20:,.0f} MiB",
            flush=True,
        )
    print(f"target: at most {TARGET} of unsharded")


if __name__ == "__main__":
    main()
