"""JPEG photographs to randomly cropped and flipped batches, against a DataLoader: python -m benchmarks.loader FOLDER"""

import ctypes
import platform
from collections import deque
from functools import partial
from pathlib import Path

from benchmarks import image_folders, turns
from treadle import Plan
from treadle.engine import hardware
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.augment import Augmentation
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.loading.loader import TrainingBatches, training_reader
from treadle.vision.options.recipe import Recipe

SIDE, LEAST_AREA, BATCH = 224, 0.08, 32
UPDATES_PER_ROUND = 48


def treadle_loader(folder: Path, *, first_pass: bool) -> turns.Train:
    """With `first_pass`, every pass starts with an empty cache, and its time includes allocating the cache."""
    hardware.keep_freed_memory()
    images, augmentation = (
        ImageSet.from_items(*image_folders.list_images(folder)),
        Augmentation(flip=True, crop_area=LEAST_AREA),
    )
    view, per_pass = Preprocessing((SIDE, SIDE, 3)), len(images) // BATCH
    new_reader = partial(training_reader, images, view, augmentation, DecodePool(), Recipe().cache_mib << 20)
    reader, done = new_reader(), 0

    def load(updates: int) -> None:
        nonlocal reader, done
        for start in range(done, done + updates, per_pass):
            if first_pass:
                reader = new_reader()
                if platform.libc_ver()[0] == "glibc":  # Or the new cache would reuse the old one's pages.
                    ctypes.CDLL(None).malloc_trim(0)
            # Without shuffling, `per_pass` updates in a row hold no image twice, wherever they start.
            part = range(start, min(start + per_pass, done + updates))
            deque(TrainingBatches(reader, augmentation, Plan(BATCH), part, 0, shuffle=not first_pass), 0)
        done += updates

    if not first_pass:
        load(2 * per_pass)
    return load


def data_loader(folder: Path, workers: list[int]) -> turns.Train:
    """The baseline. It also gets treadle's allocator setting."""
    hardware.keep_freed_memory()
    transform = partial(image_folders.resized_crop, side=SIDE, least_area=LEAST_AREA)
    images = image_folders.ImageFolder(*image_folders.list_images(folder), "RGB", transform)
    return image_folders.with_fastest_loader(partial(deque, maxlen=0), images, BATCH, workers, UPDATES_PER_ROUND)


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("folder", type=Path, help="photographs, in folders of any depth")
    parser.add_argument("--workers", type=int, nargs="+", default=image_folders.WORKERS, help="num_workers to try")
    arguments = parser.parse_args()
    if len(image_folders.list_images(arguments.folder)[0]) < BATCH:
        parser.error(f"{arguments.folder} has fewer than {BATCH} photographs")
    contenders = {
        "treadle, first pass": partial(treadle_loader, arguments.folder, first_pass=True),
        "treadle, later passes": partial(treadle_loader, arguments.folder, first_pass=False),
        "DataLoader": partial(data_loader, arguments.folder, arguments.workers),
    }
    turns.compare(
        f"loader at {SIDE} px",
        contenders,
        baseline="DataLoader",
        batch=BATCH,
        updates_per_round=UPDATES_PER_ROUND,
        rounds=arguments.rounds,
    )


if __name__ == "__main__":
    main()
