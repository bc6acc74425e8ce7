"""A ResNet-18 from ONNX against the same network written natively: python -m benchmarks.onnx_step

Both run on `Trainer`, at the device's fastest precision, with SGD and the default allocator.
"""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn

import treadle
import treadle.onnx
from benchmarks import native, turns
from treadle.engine import hardware

BASELINE, BATCH, SIDE = "native", 16, 224


def export(path: Path, *, symbolic: bool) -> Path:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            native.resnet18(),
            (torch.randn(1, 3, SIDE, SIDE),),
            path,
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            input_names=["images"],
            dynamic_axes={"images": {0: "batch"}} if symbolic else None,
        )
    return path


def contender(path: Path | None, mode: str, *, keep_memory: bool = False) -> turns.Train:
    if keep_memory:
        hardware.keep_freed_memory()
    model = native.resnet18() if path is None else treadle.onnx.load(path)
    plan = treadle.Plan(BATCH, precision=hardware.fastest_precision(hardware.default_device()), compile=mode)
    trainer = treadle.Trainer(model, nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.01, 0.9), plan)
    batch = torch.randn(BATCH, 3, SIDE, SIDE), torch.arange(BATCH)

    def train(updates: int) -> None:
        trainer.run(treadle.SyntheticData(batch, updates))
        if trainer.compiled != (mode == "on"):
            raise RuntimeError("the step did not compile, so this would measure something else")

    return train


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("--compile", nargs="+", choices=["on", "off"], default=["on", "off"])
    parser.add_argument("--keep-memory", action="store_true", help="use the allocator setting of `treadle train`")
    parser.set_defaults(rounds=31)  # The contenders are close, and a round varies by 10% or more.
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = {
            "ONNX": export(Path(folder, "symbolic.onnx"), symbolic=True),
            "ONNX, batch size lifted from 1": export(Path(folder, "one.onnx"), symbolic=False),
            BASELINE: None,
        }
        for mode in arguments.compile:
            contenders = {
                name: partial(contender, path, mode, keep_memory=arguments.keep_memory) for name, path in paths.items()
            }
            title = f"resnet18, compile={mode}"
            turns.compare(
                title, contenders, baseline=BASELINE, batch=BATCH, updates_per_round=2, rounds=arguments.rounds
            )


if __name__ == "__main__":
    main()
