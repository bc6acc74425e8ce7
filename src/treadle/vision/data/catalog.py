"""The public datasets that `--dataset` accepts by name."""

from collections.abc import Mapping
from typing import NamedTuple

Shape = tuple[int, int, int]
"""Height, width and channels."""


class DatasetInfo(NamedTuple):
    shape: Shape
    classes: int
    training_images: int
    folder: str
    """The usual name of the dataset's folder."""
    url: str = ""
    files: Mapping[str, str] = {}
    """The SHA-256 of each file under `url`."""
    class_names: tuple[str, ...] = ()
    first_labels: tuple[int, ...] = ()
    """The labels of the first ten training images. They tell apart datasets whose files have the same names."""


_FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")

DATASETS = {
    "mnist": DatasetInfo(
        (28, 28, 1),
        10,
        60_000,
        "mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
        first_labels=(5, 0, 4, 1, 9, 2, 1, 3, 1, 4),
    ),
    "fashion_mnist": DatasetInfo(
        (28, 28, 1),
        10,
        60_000,
        "fashion-mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        {
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
        _FASHION,
        first_labels=(9, 0, 0, 3, 0, 2, 7, 2, 5, 5),
    ),
    "cifar10": DatasetInfo(
        (32, 32, 3),
        10,
        50_000,
        "cifar-10-batches-bin",
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        first_labels=(6, 9, 9, 4, 1, 1, 2, 7, 8, 3),
    ),
    "cifar100": DatasetInfo(
        (32, 32, 3),
        100,
        50_000,
        "cifar-100-binary",
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"},
        first_labels=(19, 29, 0, 11, 1, 86, 90, 28, 23, 31),
    ),
    "imagenet": DatasetInfo((224, 224, 3), 1000, 1_281_167, "imagenet-data"),
}
