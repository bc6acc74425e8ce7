"""DINOv2-small's forward pass as `treadle train` runs it, against transformers' own: python -m benchmarks.features

Each SET, a folder with train/ and val/, also gets a logistic regression on either side's features, to compare errors.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import turns

BATCH = 8


def forward(contender: str, precision: str) -> Callable[[Any], Any]:
    import torch
    from transformers import AutoModel

    import treadle
    from treadle.engine.compile import FrozenFunction

    treadle.keep_freed_memory()
    model = AutoModel.from_pretrained("facebook/dinov2-small")

    def features(images: torch.Tensor) -> torch.Tensor:
        tokens = model(images).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    run = features if contender == "transformers" else FrozenFunction(features, None, quantise="int16" in contender)
    return torch.no_grad()(torch.autocast("cpu", enabled=precision != "32.32")(run))


def timed(contender: str, precision: str) -> turns.Train:
    import torch

    run, images = forward(contender, precision), torch.randn(BATCH, 224, 224, 3).permute(0, 3, 1, 2)

    def batches(count: int) -> None:
        with torch.autocast("cpu", enabled=precision != "32.32"):  # One context, so the peer casts each weight once.
            for _ in range(count):
                run(images)

    return batches


def errors(run: Callable[[Any], Any], folder: Path) -> str:
    import numpy as np
    import torch
    from sklearn.linear_model import LogisticRegression

    from benchmarks.linear_probe import MEAN, STD, centre

    def encode(split: str) -> tuple[Any, Any]:
        paths = sorted(folder.glob(f"{split}/*/*"))
        pixels = torch.from_numpy(np.stack([*map(centre, paths)]))
        rows = [run(((batch / 255 - MEAN) / STD).permute(0, 3, 1, 2)) for batch in pixels.split(BATCH)]
        return torch.cat(rows).double().numpy(), np.array([path.parent.name for path in paths])

    probe, (x, y) = LogisticRegression(max_iter=2000).fit(*encode("train")), encode("val")
    return f"{(probe.predict(x) != y).sum()} errors in {len(y)}"


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("sets", nargs="*", type=Path, metavar="SET")
    parser.add_argument("--precision", choices=["32.32", "bf16.32"], default="32.32")
    arguments = parser.parse_args()
    names = ["treadle", *["treadle, int16"] * (arguments.precision == "32.32"), "transformers"]
    contenders = {name: partial(timed, name, arguments.precision) for name in names}
    options = {"batch": BATCH, "updates_per_round": 2, "rounds": arguments.rounds}
    turns.compare("DINOv2-small", contenders, baseline="transformers", **options)
    for name in names if arguments.sets else ():
        run = forward(name, arguments.precision)
        print(f"{name}:", "; ".join(f"{folder.name}, {errors(run, folder)}" for folder in arguments.sets), flush=True)


if __name__ == "__main__":
    main()
