"""Torch modules through `Trainer`, against the faster of eager and compiled PyTorch: python -m benchmarks.cpu_targets

The peers use channels_last and fused SGD, and every contender has treadle's allocator setting. For AVX2 figures on an
AVX-512 CPU, set ATEN_CPU_CAPABILITY=avx2 and ONEDNN_MAX_CPU_ISA=AVX2.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import turns


class Work(NamedTuple):
    batch: int
    shape: tuple[int, ...]
    updates: int
    """In a round, or for a cold start in all."""


STEPS = {
    "cifar_resnet20": Work(128, (3, 32, 32), 8),
    "resnet18": Work(16, (3, 224, 224), 2),
    "resnet50": Work(16, (3, 224, 224), 1),
    "efficientnet_b0": Work(16, (3, 224, 224), 2),
    "vit_small": Work(16, (3, 224, 224), 1),
}
COLD_STARTS = {"resnet18": Work(16, (3, 224, 224), 20), "mlp": Work(16, (32,), 5000)}


def parts(name: str, work: Work) -> tuple[Any, tuple[Any, Any]]:
    import torch

    import treadle
    from benchmarks import native

    treadle.keep_freed_memory()
    x = torch.randn(work.batch, *work.shape)
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    return getattr(native, name)(), (x, torch.arange(work.batch) % 10)


def ours(name: str, work: Work, precision: str, mode: str) -> turns.Train:
    import torch

    import treadle

    model, batch = parts(name, work)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=1e-4)
    plan = treadle.Plan(work.batch, precision=precision, compile=mode)
    trainer = treadle.Trainer(model, torch.nn.CrossEntropyLoss(), optimizer, plan, device="cpu")
    return lambda updates: trainer.run([batch] * updates)


def pytorch(name: str, work: Work, precision: str, compiled: bool) -> turns.Train:
    import torch

    # Inductor would reuse code that it generated for another vector width, and crash.
    cache = Path(tempfile.gettempdir(), f"inductor-{torch.backends.cpu.get_cpu_capability()}")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    model, (x, y) = parts(name, work)
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=1e-4, fused=True)

    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(x), y)

    if precision != "32.32":
        loss = torch.autocast("cpu", torch.bfloat16)(loss)
    step = torch.compile(loss) if compiled else loss

    def train(updates: int) -> None:
        for _ in range(updates):
            optimizer.zero_grad()
            step(x, y).backward()
            optimizer.step()

    return train


def cold_start(name: str, precision: str, rounds: int) -> None:
    """Time whole processes, each with an empty cache: treadle with `compile` at "auto" and "off", and eager PyTorch."""

    def seconds(contender: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"XDG_CACHE_HOME": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
            command = [sys.executable, "-m", __spec__.name, "--precision", precision, "--only", contender, name]
            start = time.perf_counter()
            subprocess.run(command, env=environment, check=True)
            return time.perf_counter() - start

    contenders = "auto", "off", "eager"
    times = [{who: seconds(who) for who in contenders[:: 1 if n % 2 else -1]} for n in range(rounds)]
    median = statistics.median(each["auto"] for each in times)
    print(f"{COLD_STARTS[name].updates:,} updates of {name} in a fresh process take {median:.1f} s")
    for baseline, title in (("eager", "eager PyTorch"), ("off", "compile='off'")):
        ratios = sorted(each[baseline] / each["auto"] for each in times)
        print(f"  ratio to {title}: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True)


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=list(STEPS))
    parser.add_argument("--cold-starts", nargs="*", choices=COLD_STARTS, default=list(COLD_STARTS))
    parser.add_argument("--precision", choices=["32.32", "bf16.32"], default="32.32")
    parser.add_argument("--only", nargs=2, metavar=("CONTENDER", "MODEL"), help="run one cold start, untimed")
    arguments = parser.parse_args()
    if arguments.only:
        contender, name = arguments.only
        build = partial(pytorch, compiled=False) if contender == "eager" else partial(ours, mode=contender)
        build(name, COLD_STARTS[name], arguments.precision)(COLD_STARTS[name].updates)
        return
    for name in arguments.steps:
        work = STEPS[name]
        contenders = {
            "treadle": partial(ours, name, work, arguments.precision, "on"),
            "eager": partial(pytorch, name, work, arguments.precision, False),
            "compiled": partial(pytorch, name, work, arguments.precision, True),
        }
        options = {"batch": work.batch, "updates_per_round": work.updates, "rounds": arguments.rounds}
        turns.compare(name, contenders, baseline=["eager", "compiled"], **options)
    for name in arguments.cold_starts:
        cold_start(name, arguments.precision if name != "mlp" else "32.32", min(arguments.rounds, 5))


if __name__ == "__main__":
    main()
