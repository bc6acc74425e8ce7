"""The datasets that `--dataset` names."""

from typing import NamedTuple

Shape = tuple[int, int, int]
"""Height, width and channels."""


class Known(NamedTuple):
    shape: Shape
    classes: int
    training_images: int
    class_names: tuple[str, ...] = ()


_CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")

DATASETS = {
    "mnist": Known((28, 28, 1), 10, 60_000),
    "fashion_mnist": Known((28, 28, 1), 10, 60_000, _CLOTHES),
    "cifar10": Known((32, 32, 3), 10, 50_000),
    "cifar100": Known((32, 32, 3), 100, 50_000),
    "imagenet": Known((224, 224, 3), 1000, 1_281_167),
}
