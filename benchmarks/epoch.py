"""Steady-state epochs from PNG files, against tuned PyTorch with a DataLoader: python -m benchmarks.epoch

Both sides train cifar_resnet8 on Fashion-MNIST in class folders, with shifts and flips. Neither validates or saves.
"""

import math
import tempfile
import threading
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks import image_folders, native, turns
from treadle.engine import hardware
from treadle.vision.data import sources
from treadle.vision.data.dataset import ImageSet

BATCH, SHIFT, SMOOTHING, LEARNING_RATE, DECAY = 128, 2, 0.1, 0.01, 1e-4
TRIAL_UPDATES = 30
BASELINE = "tuned PyTorch"


class EpochGate:
    """A progress callback that blocks the run after each epoch, until the benchmark requests the next."""

    def __init__(self) -> None:
        self.requests, self.results = SimpleQueue(), SimpleQueue()

    def on_start(self, updates: int) -> None:
        self.requests.get()

    def on_features(self, name: str, done: int, total: int) -> None:
        """A run from random weights has no feature pass."""

    def on_progress(self, updates: int, loss: float, images_per_second: float) -> None:
        """There is no progress bar."""

    def on_log(self, record: dict[str, object]) -> None:
        self.results.put(record)
        self.requests.get()


def write(images: ImageSet, folder: Path) -> None:
    for label in np.unique(images.labels):
        (folder / str(label)).mkdir(parents=True)
    for index, label in enumerate(images.labels):
        Image.fromarray(images.take(index)[..., 0]).save(folder / str(label) / f"{index}.png")


def treadle_train(folder: Path) -> turns.Train:
    """One run of what `treadle train --compile on` does. Its first epoch, which decodes the files, is the warm-up."""
    from treadle.vision.job import make_job
    from treadle.vision.run import Run
    from treadle.vision.run_files.directory import RunDirectory

    hardware.keep_freed_memory()
    options = {"dataset-path": folder, "model-name": "cifar_resnet8", "micro-batch-size": BATCH, "num-epochs": 1001}
    options |= {"flip": True, "shift": SHIFT, "label-smoothing": SMOOTHING, "l2-regularization": DECAY}
    options |= {"learning-rate": LEARNING_RATE, "lr-warmup-params": None, "validation": False, "ckpts-per-epoch": 0}
    job = make_job(options | {"compile": "on"}, lambda: hardware.fastest_precision(hardware.default_device()))
    training, gate = Run(job, RunDirectory(folder.with_name("run"))), EpochGate()

    def run() -> None:
        try:
            training.run(gate, resume=False)
        finally:
            gate.results.put(None)

    def train(updates: int) -> None:
        for _ in range(math.ceil(updates / job.updates_per_epoch)):
            gate.requests.put(True)
            if gate.results.get() is None:
                raise RuntimeError("the run has failed")

    threading.Thread(target=run, daemon=True).start()
    return train


def tuned_pytorch(folder: Path, workers: list[int], *, keep_memory: bool) -> turns.Train:
    """Channels-last, bf16 autocast where it is fast, `torch.compile` over model and loss, and fused SGD."""
    if keep_memory:
        hardware.keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    device = hardware.default_device()
    bf16 = hardware.fastest_precision(device) == "bf16.32"
    model = native.cifar_resnet8(channels=1).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=DECAY, fused=True)

    @torch.compile
    def loss(pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            return F.cross_entropy(model(pixels.permute(0, 3, 1, 2) / 64 - 2), labels, label_smoothing=SMOOTHING)

    def train(batches: Iterable[list[torch.Tensor]]) -> float:
        for batch in batches:
            value = loss(*(tensor.to(device, non_blocking=True) for tensor in batch))
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        return value.item()

    transform = partial(image_folders.shifted, max_shift=SHIFT)
    images = image_folders.ImageFolder(*image_folders.list_images(folder), "L", transform)
    return image_folders.with_fastest_loader(train, images, BATCH, workers, TRIAL_UPDATES)


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("--idx", type=Path, help="a folder of Fashion-MNIST's IDX files, in place of the sample")
    parser.add_argument("--workers", type=int, nargs="+", default=image_folders.WORKERS, help="num_workers to try")
    arguments = parser.parse_args()
    images = (sources.find(arguments.idx, None) if arguments.idx else sources.sample()).training
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "images")
        write(images, folder)
        baseline = partial(tuned_pytorch, folder, arguments.workers)
        contenders = {
            "treadle": partial(treadle_train, folder),
            BASELINE: partial(baseline, keep_memory=False),
            f"{BASELINE}, our allocator": partial(baseline, keep_memory=True),
        }
        turns.compare(
            f"an epoch of {len(images):,} PNG files",
            contenders,
            baseline=BASELINE,
            batch=BATCH,
            updates_per_round=len(images) // BATCH,
            rounds=arguments.rounds,
        )


if __name__ == "__main__":
    main()
