"""A user's script, for test_fit_processes.py: `python -m tests.engine.fit_script FOLDER STOP CASE...`.

Each process saves its results in FOLDER. A nonzero STOP is the signal that rank 0 sends its process group in update 5.
Under torchrun, each case is also interrupted on one rank, and resumed within this process.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch

from tests import fit_data as data

EPOCHS = 3
RANK = int(os.environ.get("RANK", "0"))
CASES = {
    "workers": (data.WITH_WORKERS["workers"], {"replicas": 2, "accumulation": 2}),
    "augmented": (data.SOURCES["loader"], {"replicas": 2, "accumulation": 2}),
    "persistent": (lambda: data.loader(data.Plain(), num_workers=1, persistent_workers=True), {"replicas": 4}),
    "stream": (data.Stream, {"replicas": 2, "accumulation": 2}),
    "pipeline": (lambda: data.loader(data.Plain()), {"accumulation": 4, "splits": ["2"]}),
}


def fit(folder, case, interrupt=lambda: None, seed=0):
    source, plan = CASES[case]
    data.seed_all(seed)
    optimizer = data.adam(net := data.model())
    trainer = data.trainer(net, optimizer, plan)
    optimizer.register_step_post_hook(lambda *_: interrupt() if trainer.updates == 4 else None)
    options = {"directory": folder, "resume": True, "checkpoint_every": 2, "loggers": ["csv"]}
    history = trainer.fit(source(), EPOCHS, validation=data.BATCHES, **options)
    return net.state_dict(), data.untimed(history)


if __name__ == "__main__":
    folder, stop, results = Path(sys.argv[1]), int(sys.argv[2]), {}
    for case in sys.argv[3:]:
        results[case] = fit(folder / case, case, lambda: os.killpg(0, stop) if stop and RANK == 0 else None)
        if "RANK" in os.environ:
            with suppress(SystemExit):
                fit(folder / f"{case}-parts", case, lambda: signal.raise_signal(signal.SIGTERM) if RANK == 1 else None)
                raise AssertionError("fit went on")
            if RANK == 0:
                shutil.copytree(folder / f"{case}-parts", folder / f"{case}-stopped")
            results[f"{case}-parts"] = fit(folder / f"{case}-parts", case, seed=7)
    torch.save(results, folder / f"results-{RANK}.pt")
