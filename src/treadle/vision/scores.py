"""How well a model does on labelled images, in memory that does not grow with their number."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MISTAKES_KEPT = 48


class Mistake(NamedTuple):
    loss: float
    image: int
    predicted: int
    confidence: float


class Scores:
    def __init__(self) -> None:
        self.confusion = Counter[tuple[int, int]]()
        """Images by their label and by the prediction."""
        self.mistakes: list[Mistake] = []
        """The worst first."""
        self._loss = 0.0
        self._in_top_5 = 0

    def summary(self) -> dict[str, Any]:
        samples = self.confusion.total()
        return {
            "accuracy": sum(count for (label, guess), count in self.confusion.items() if label == guess) / samples,
            "top5_accuracy": self._in_top_5 / samples,
            "loss": self._loss / samples,
            "samples": samples,
        }

    def by_class(self, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """Return a row for each class. One with no images has no accuracy."""
        samples, rivals = np.zeros(len(class_names), int), {}
        for (label, guess), count in sorted(self.confusion.items(), key=lambda item: item[1]):
            samples[label] += count
            if guess != label:
                rivals[label] = class_names[guess]
        return [
            {
                "class": name,
                "samples": count,
                "accuracy": self.confusion[label, label] / count if count else None,
                "mistaken_for": rivals.get(label),
            }
            for label, (name, count) in enumerate(zip(class_names, samples.tolist(), strict=True))
        ]

    def add(self, logits: Tensor, targets: NDArray[np.int64]) -> Self:
        """Count the next images of the set."""
        labels, start = torch.from_numpy(targets), self.confusion.total()
        logs = logits.double().log_softmax(-1)
        losses, (best, guesses) = -logs.gather(1, labels[:, None])[:, 0], logs.max(-1)
        self._loss += losses.sum().item()
        # Ties go to the lower class number, as they do for the prediction.
        top = logs.sort(dim=-1, descending=True, stable=True).indices[:, :5]
        self._in_top_5 += int((top == labels[:, None]).sum())
        self.confusion.update(zip(labels.tolist(), guesses.tolist(), strict=True))
        wrong = (guesses != labels).nonzero()[:, 0]
        columns = losses[wrong], wrong + start, guesses[wrong], best[wrong].exp()
        found = map(Mistake._make, zip(*(column.tolist() for column in columns), strict=True))
        self.mistakes = heapq.nlargest(MISTAKES_KEPT, [*self.mistakes, *found])
        return self
