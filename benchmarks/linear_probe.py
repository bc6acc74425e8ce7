"""The baseline for default_run and tasks, a plain PyTorch linear probe: python -m benchmarks.linear_probe DATA

Frozen DINOv2-small on the central 87.5% of each image at 224 pixels, its class token and mean patch token concatenated,
and a logistic regression with C = 1, fitted by L-BFGS, or a ridge regression whose strength is cross-validated. It
prints its validation scores as JSON. DATA is a folder with train/ and val/ in it, or a list with the columns id and
split, beside images/ID.jpg.
"""

import argparse
import csv
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModel

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
BATCH = 8
LOSSES = {"single-label": F.cross_entropy, "multi-label": F.binary_cross_entropy_with_logits}


def centre(path: Path) -> np.ndarray:
    image = Image.open(path).convert("RGB")
    side = 0.875 * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))


@torch.inference_mode()
def features(model: torch.nn.Module, paths: list[Path]) -> torch.Tensor:
    rows = []
    with ThreadPoolExecutor() as threads:
        pixels = torch.from_numpy(np.stack([*threads.map(centre, paths)]))
    for batch in pixels.split(BATCH):
        tokens = model(((batch / 255 - MEAN) / STD).permute(0, 3, 1, 2)).last_hidden_state
        rows.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return torch.cat(rows)


def read(data: Path, split: str, columns: list[str]) -> tuple[list[Path], torch.Tensor]:
    if data.is_dir():
        classes, paths = sorted(p.name for p in (data / "train").iterdir()), sorted((data / split).glob("*/*"))
        return paths, torch.tensor([classes.index(path.parent.name) for path in paths])
    with data.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    paths = [data.parent / "images" / f"{row['id']}.jpg" for row in rows]
    return paths, torch.tensor([[float(row[name]) for name in columns] for row in rows])


def fit(x: torch.Tensor, y: torch.Tensor, criterion: Callable[..., torch.Tensor]) -> torch.nn.Linear:
    head = torch.nn.Linear(x.shape[1], y.shape[1] if y.ndim == 2 else int(y.max()) + 1)
    for weight in head.parameters():
        torch.nn.init.zeros_(weight)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = criterion(head(x), y, reduction="sum") + head.weight.square().sum() / 2
        value.backward()
        return value

    optimizer.step(loss)
    return head.requires_grad_(False)


def fit_ridge(x: torch.Tensor, y: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """At a fixed strength of 1, it would be worse than guessing the median."""
    from sklearn.linear_model import RidgeCV

    ridge = RidgeCV(np.logspace(0, 5, 11)).fit(x.double().numpy(), y.numpy())
    return lambda x: torch.from_numpy(ridge.predict(x.numpy())).view(len(x), -1)


def scores(outputs: torch.Tensor, y: torch.Tensor, task: str) -> dict[str, float]:
    if task == "regression":
        return {"mae": float((outputs - y).abs().mean())}
    if task == "multi-label":
        return {"macro_f1": float((2 * ((outputs > 0) * y).sum(0) / ((outputs > 0) + y).sum(0)).nanmean())}
    right = (outputs.argmax(1) == y).float()
    recalls = [float(right[y == label].mean()) for label in y.unique()]
    return {"errors": int((1 - right).sum()), "balanced_accuracy": sum(recalls) / len(recalls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--task", choices=[*LOSSES, "regression"], default="single-label")
    parser.add_argument("--label-column", default="", metavar="A[,B]")
    arguments, model = parser.parse_args(), AutoModel.from_pretrained("facebook/dinov2-small")
    training, validation = (
        read(arguments.data, split, arguments.label_column.split(",")) for split in ("train", "val")
    )
    x, y = features(model, training[0]).clone(), training[1]
    head = fit_ridge(x, y) if arguments.task == "regression" else fit(x, y, LOSSES[arguments.task])
    print(json.dumps(scores(head(features(model, validation[0]).clone()), validation[1], arguments.task)))


if __name__ == "__main__":
    main()
