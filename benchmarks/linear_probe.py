"""The baseline for default_run, a plain PyTorch linear probe: python -m benchmarks.linear_probe TRAIN VALIDATION

Frozen DINOv2-small on the central 87.5% of each image at 224 pixels, its class token and mean patch token concatenated,
and a logistic regression with C = 1, fitted by L-BFGS. It prints the number of validation errors.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModel

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
BATCH = 8


def centre(path: Path) -> np.ndarray:
    image = Image.open(path).convert("RGB")
    side = 0.875 * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))


@torch.inference_mode()
def features(model: torch.nn.Module, folder: Path, classes: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    paths, rows = sorted(folder.glob("*/*")), []
    with ThreadPoolExecutor() as threads:
        pixels = torch.from_numpy(np.stack([*threads.map(centre, paths)]))
    for batch in pixels.split(BATCH):
        tokens = model(((batch / 255 - MEAN) / STD).permute(0, 3, 1, 2)).last_hidden_state
        rows.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return torch.cat(rows), torch.tensor([classes.index(path.parent.name) for path in paths])


def main() -> None:
    training, validation = map(Path, sys.argv[1:])
    model, classes = AutoModel.from_pretrained("facebook/dinov2-small"), sorted(p.name for p in training.iterdir())
    x, y = (tensor.clone() for tensor in features(model, training, classes))
    head = torch.nn.Linear(x.shape[1], len(classes))
    for weight in head.parameters():
        torch.nn.init.zeros_(weight)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(head(x), y, reduction="sum") + head.weight.square().sum() / 2
        value.backward()
        return value

    optimizer.step(loss)
    x, y = features(model, validation, classes)
    print(int((head(x.clone()).argmax(1) != y).sum()))


if __name__ == "__main__":
    main()
