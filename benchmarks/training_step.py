"""Training rate and peak memory against tuned PyTorch: python -m benchmarks.training_step"""

from functools import partial

from benchmarks import turns
from benchmarks.contenders import BASELINE, CONTENDERS, GPU_CONTENDERS, Workload

WORKLOADS = {
    "cifar_resnet20": Workload("cifar_resnet20", "cifar10", side=32, classes=10, batch=128, updates_per_round=10),
    "resnet50": Workload("resnet50", "imagenet", side=224, classes=1000, batch=16, updates_per_round=3),
}


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--gpu", action="store_true", help="batch 256, longer rounds, and treadle's options for a GPU")
    arguments = parser.parse_args()
    for model in arguments.models:
        workload, factories = WORKLOADS[model], {name: CONTENDERS[name] for name in (*arguments.contenders, BASELINE)}
        if arguments.gpu:
            workload, factories = workload._replace(batch=256, updates_per_round=32), factories | GPU_CONTENDERS
        chosen = {name: partial(make, workload) for name, make in factories.items()}
        turns.compare(
            model,
            chosen,
            baseline=BASELINE,
            batch=workload.batch,
            updates_per_round=workload.updates_per_round,
            rounds=arguments.rounds,
        )


if __name__ == "__main__":
    main()
