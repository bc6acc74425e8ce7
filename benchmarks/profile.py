"""Where a compiled update's time goes: python -m benchmarks.profile"""

import argparse
from collections import Counter

from torch import profiler

from benchmarks.contenders import BASELINE, CONTENDERS
from benchmarks.training_step import WORKLOADS
from benchmarks.turns import Train

# treadle's own convolutions include the batch norm, ReLU and residual sums that are fused into them.
CONVOLUTIONS = {
    "treadle::conv2d": "forward",
    "treadle::conv2d_backward_input": "input gradients",
    "treadle::conv2d_backward_weight": "weight gradients",
    "aten::convolution": "forward, in oneDNN",
    "aten::convolution_backward": "gradients, in oneDNN",
}


def time_fractions(train: Train, updates: int) -> dict[str, float]:
    """Return the fraction of the time that each kind of convolution takes."""
    train(3)
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU]) as recorded, profiler.record_function("all"):
        train(updates)
    spent = Counter({event.key: event.cpu_time_total for event in recorded.key_averages()})
    return {label: spent[name] / spent["all"] for name, label in CONVOLUTIONS.items() if spent[name]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contender", choices=["treadle", BASELINE], default="treadle")
    arguments = parser.parse_args()
    for model in arguments.models:
        workload = WORKLOADS[model]
        fractions = time_fractions(CONTENDERS[arguments.contender](workload), 3 * workload.updates_per_round)
        parts = ", ".join(f"{label} {fraction:.0%}" for label, fraction in fractions.items())
        print(f"{model}: {sum(fractions.values()):.0%} of an update is in convolutions ({parts})", flush=True)


if __name__ == "__main__":
    main()
