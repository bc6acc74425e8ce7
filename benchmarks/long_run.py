"""Memory over 100,000 updates of a small model, with its outfeed drained: python -m benchmarks.long_run

It fails if memory grows, or if a thread or a process is left when the run has ended.
"""

import argparse
import itertools
import multiprocessing
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks import small_model
from benchmarks.small_model import BATCH, ROUND

Callback = Callable[[], None]
"""Called after every `ROUND` updates."""
MAX_GROWTH_MIB = 2


def trainer(updates: int, sample_memory: Callback) -> None:
    import torch.nn.functional as F

    from treadle import Plan, Trainer

    model, optimizer, batches = small_model.torch_parts()
    engine = Trainer(model, F.cross_entropy, optimizer, Plan(BATCH, updates_per_execution=100))
    for execution in engine.executions(itertools.islice(itertools.cycle(batches), updates), outfeed=["output"]):
        if execution.updates % ROUND == 0:
            sample_memory()


def fit(updates: int, sample_memory: Callback) -> None:
    import numpy as np

    from treadle.ipu.ipu_outfeed_queue import IPUOutfeedQueue
    from treadle.keras.enqueuers import wrap_loss_in_enqueuer

    import keras  # isort: skip

    def drain(*_: object) -> None:
        if len(queue.dequeue()) != ROUND:
            raise RuntimeError("the outfeed has lost steps")
        sample_memory()

    queue = IPUOutfeedQueue()
    model = small_model.keras_model(wrap_loss_in_enqueuer(keras.losses.SparseCategoricalCrossentropy, queue)(), "auto")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=drain)]
    model.fit(*map(np.concatenate, small_model.data(ROUND)), epochs=updates // ROUND, callbacks=callbacks, verbose=0)


def session(updates: int, sample_memory: Callback) -> None:
    train = small_model.session("auto")
    for _ in range(updates // ROUND):
        train(ROUND)
        sample_memory()


def measure(run: Callable[[int, Callback], None], updates: int) -> tuple[float, float, list[str]]:
    """Return the RSS in MiB after a tenth of the run, its peak after that, and any leftover threads and processes."""
    process, rss = psutil.Process(), []
    run(updates, lambda: rss.append(process.memory_info().rss / 2**20))
    threads = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
    settled = rss[len(rss) // 10 :]
    return settled[0], max(settled), threads + [child.name() for child in process.children(recursive=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100_000)
    arguments, failed = parser.parse_args(), False
    for name, run in {"Trainer": trainer, "Keras": fit, "PopART": session}.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            early, peak, left = worker.submit(measure, run, arguments.updates).result()
        print(f"{name}: {early:.1f} MiB after a tenth, then at most {peak:.1f}; left running: {left or 'nothing'}")
        failed |= peak > early + MAX_GROWTH_MIB or bool(left)
    return failed


if __name__ == "__main__":
    sys.exit(main())
