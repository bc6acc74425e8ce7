"""The trainers that are compared. Each factory returns a function that runs N updates on one repeated uint8 batch.

All of them normalise the pixels, and use cross-entropy and SGD with momentum and L2 regularization. Imports are local,
so that a contender's peak memory includes only the libraries that it uses.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.turns import Train


class Workload(NamedTuple):
    model: str
    dataset: str
    side: int
    classes: int
    batch: int
    updates_per_round: int

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        pixels = np.random.default_rng(0).integers(0, 256, (self.batch, self.side, self.side, 3), np.uint8)
        return pixels, np.arange(self.batch) % self.classes


def treadle_engine(workload: Workload, *, keep_memory: bool, options: Mapping[str, object] | None = None) -> Train:
    """The model and trainer that `treadle train --compile on` builds."""
    from treadle import SyntheticData
    from treadle.engine import hardware
    from treadle.vision.job import make_job
    from treadle.vision.networks import loading
    from treadle.vision.training.trainer import build_trainer

    if keep_memory:
        hardware.keep_freed_memory()
    defaults = {"model-name": workload.model, "dataset": workload.dataset, "micro-batch-size": workload.batch}
    options = {**defaults, **(options or {})}
    job = make_job(
        options | {"synthetic-data": "host", "compile": "on", "learning-rate": 0.01, "lr-warmup-params": None},
        lambda: hardware.fastest_precision(hardware.default_device()),
    )
    trainer, batch = build_trainer(job, loading.build(job)), workload.data()

    def train(updates: int) -> None:
        trainer.run(SyntheticData(batch, updates * job.plan.replicas * job.plan.accumulation))
        if not trainer.compiled:
            raise RuntimeError("treadle did not compile, so this would not measure the tuned path")

    return train


def tuned_pytorch(workload: Workload, *, keep_memory: bool, distributed: bool = False) -> Train:
    """Channels-last, bf16 autocast where it is fast, `torch.compile` over model and loss, and fused SGD."""
    import torch
    import torch._dynamo
    import torch.nn.functional as F

    from benchmarks import native
    from treadle.engine import hardware

    if keep_memory:
        hardware.keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    device = hardware.default_device()
    bf16 = hardware.fastest_precision(device) == "bf16.32"
    model = getattr(native, workload.model)().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4, fused=True)
    batch = [torch.from_numpy(array) for array in workload.data()]
    if device.type == "cuda":
        batch = [tensor.pin_memory() for tensor in batch]

    @torch.compile
    def loss(pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            return F.cross_entropy(model(pixels.permute(0, 3, 1, 2) / 64 - 2), labels)

    if distributed:
        # Wrap the compiled function in DDP. With DDP inside it, Dynamo compiles each block alone, at half the speed.
        torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        torch._dynamo.config.optimize_ddp = device.type == "cuda"
        wrapper = torch.nn.ModuleList([model])
        wrapper.forward = loss
        loss = torch.nn.parallel.DistributedDataParallel(wrapper, gradient_as_bucket_view=True, broadcast_buffers=False)

    def train(updates: int) -> float:
        for _ in range(updates):
            value = loss(*(tensor.to(device, non_blocking=True) for tensor in batch))
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        return value.item()

    return train


def stock_keras(workload: Workload) -> Train:
    """`fit` on the torch backend, with Keras's defaults: float32, not compiled."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from treadle.vision.models import ModelFactory

    model = ModelFactory.create_model(workload.model, preprocessing=keras.layers.Rescaling(1 / 64, -2))
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9, weight_decay=1e-4), "sparse_categorical_crossentropy")
    pixels, labels = workload.data()

    def train(updates: int) -> None:
        data = np.concatenate([pixels] * updates), np.tile(labels, updates)
        model.fit(*data, batch_size=workload.batch, shuffle=False, verbose=0)

    return train


BASELINE = "tuned PyTorch"
CONTENDERS: dict[str, Callable[[Workload], Train]] = {
    "treadle": partial(treadle_engine, keep_memory=True),
    BASELINE: partial(tuned_pytorch, keep_memory=False),
    "treadle, default allocator": partial(treadle_engine, keep_memory=False),
    "tuned PyTorch, our allocator": partial(tuned_pytorch, keep_memory=True),
    "Keras fit": stock_keras,
}
GPU_CONTENDERS: dict[str, Callable[[Workload], Train]] = {
    "treadle, overlapped copies": partial(treadle_engine, keep_memory=True, options={"overlap-copies": True}),
    "treadle, overlapped copies and CUDA graphs": partial(
        treadle_engine, keep_memory=True, options={"overlap-copies": True, "cuda-graphs": True}
    ),
}
