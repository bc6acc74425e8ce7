"""Memory and speed with recomputation, on resnet50 in five stages: python -m benchmarks.recomputation

Activation memory is torch's peak allocation during an update, minus the allocation before it. So it includes the
gradients and the kernels' scratch space. treadle's CPU kernels allocate their outputs with NumPy, whose peak is added.
"""

import itertools
import tracemalloc
from functools import partial

from benchmarks import turns
from treadle import Plan

BATCH = 32
SPLITS = ["conv2_block2_1_conv", "conv3_block1_1_conv", "conv3_block4_1_conv", "conv4_block4_1_conv"]
BASELINE = "kept"


def resnet50(mode: str, *, recompute: bool) -> turns.Train:
    import torch

    from treadle import SyntheticData, Trainer
    from treadle.engine import hardware
    from treadle.keras import lower
    from treadle.vision.models import ResNet50

    model, precision = ResNet50(), hardware.fastest_precision(hardware.default_device())
    plan = Plan(BATCH, precision=precision, splits=SPLITS, recompute=recompute, compile=mode)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    trainer = Trainer(lower(model, logits=True), torch.nn.CrossEntropyLoss(), optimizer, plan)
    batch = torch.randn(BATCH, 224, 224, 3), torch.arange(BATCH)

    def train(updates: int) -> None:
        trainer.run(SyntheticData(batch, updates))
        if trainer.compiled != (mode == "on"):
            raise RuntimeError("treadle did not compile")

    return train


def activation_mib(train: turns.Train) -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train(1)
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        train(1)
        _, in_numpy = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return (max(itertools.accumulate(changes)) + in_numpy) / 2**20


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("--compile", nargs="+", choices=["off", "on"], default=["off", "on"])
    arguments = parser.parse_args()
    for mode in arguments.compile:
        turns.compare(
            f"resnet50, compile {mode}",
            {"recomputed": partial(resnet50, mode, recompute=True), BASELINE: partial(resnet50, mode, recompute=False)},
            baseline=BASELINE,
            batch=BATCH,
            updates_per_round=1,
            rounds=arguments.rounds,
            memory=("activation MiB", activation_mib),
        )


if __name__ == "__main__":
    main()
