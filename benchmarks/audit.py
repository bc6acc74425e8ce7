"""How well `treadle audit` finds wrong labels and copies: python -m benchmarks.audit

--labels takes a folder with train/ and val/. For each seed, a tenth of its training labels are changed at random. The
audit is compared with cleanlab (pip install cleanlab) on the same features, and linear probes are trained on the clean,
the changed and the corrected labels. --copies takes datasets, to which resized and recompressed copies are added.
--vectors times the neighbour search on that many synthetic thumbnails. Other flags go to `audit` and `train`.
"""

import argparse
import csv
import io
import json
import resource
import shutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
from PIL import Image

from treadle.cli import flags as cli_flags
from treadle.cli.main import main as treadle
from treadle.vision.audit import auditing, copies
from treadle.vision.data.similarity import near_copies, neighbours

SEEDS, COPIES = 5, 100


def printed(*argv: object) -> str:
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        if treadle([*map(str, argv)]):
            raise RuntimeError(errors.getvalue())
    return output.getvalue()


def accuracy(data: Path, *flags: object) -> float:
    with tempfile.TemporaryDirectory() as run:
        printed("train", data, "--freeze-backbone", "--run-dir", run, *flags)
        return 100 * json.loads(Path(run, "summary.json").read_bytes())["validation_accuracy"]


def change_labels(data: Path, seed: int) -> set[str]:
    """Move a tenth of the training images to other classes, and return their new paths."""
    generator, classes, paths = (
        np.random.default_rng(seed),
        sorted(data.glob("train/*")),
        sorted(data.glob("train/*/*")),
    )
    moved = []
    for index in generator.choice(len(paths), len(paths) // 10, replace=False):
        others = [folder for folder in classes if folder != paths[index].parent]
        moved.append(
            paths[index].rename(others[generator.integers(len(others))] / f"moved-{index}{paths[index].suffix}")
        )
    return {path.relative_to(data).as_posix() for path in moved}


def features_by_digest(data: Path, flags: list[str]) -> dict[int, np.ndarray]:
    """Return the last block's features, from the audit's cache."""
    from treadle.vision.audit.backbone import Backbone
    from treadle.vision.data.loading.decode_pool import DecodePool

    pool = auditing.read(options := cli_flags.parse(["audit", str(data), *flags]).options)
    with DecodePool() as decoders:
        backbone = Backbone(options, pool.data, decoders, lambda *_: None)
        features = backbone.features(pool.images, 0, 0)[:, : backbone.network.feature_widths[0]]
    return dict(zip(pool.images.digests.tolist(), features.numpy(), strict=True))


def cleanlab_rankings(data: Path, features: dict[int, np.ndarray]) -> list[list[str]]:
    """Return cleanlab's label issues for two logistic regressions: its default one, and one with a stronger penalty."""
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    pool, rankings = auditing.read({"dataset-path": data}), []
    x, y = np.stack([features[digest] for digest in pool.images.digests.tolist()]), pool.images.labels
    for model in (LogisticRegression(), LogisticRegression(C=0.01)):
        probabilities = cross_val_predict(model, x, y, cv=5, method="predict_proba")
        rows = find_label_issues(y, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1)
        rankings.append([pool.paths[row] for row in rows])
    return rankings


def wrong_labels(source: Path, flags: list[str]) -> None:
    features, clean, results = features_by_digest(source, flags), accuracy(source, *flags), []
    print(f"{source}: {clean:.1f}% with its own labels")
    print(
        "seed  changed labels among the first suspects: audit, cleanlab, cleanlab C=0.01; accuracy: changed, corrected"
    )
    for seed in range(SEEDS):
        with tempfile.TemporaryDirectory() as scratch:
            changed = change_labels(data := shutil.copytree(source, Path(scratch, "data")), seed)
            (fixes := Path(scratch, "audit.csv")).write_text(text := printed("audit", data, "--format", "csv", *flags))
            suspects = [row["path"] for row in csv.DictReader(io.StringIO(text)) if row["problem"] == "label"]
            rankings = suspects, *cleanlab_rankings(data, features)
            shares = [100 * len(changed & {*ranking[: len(changed)]}) / len(changed) for ranking in rankings]
            results.append([*shares, accuracy(data, *flags), accuracy(data, "--corrections", fixes, *flags)])
        print(f"{seed:4}", *(f"{value:6.1f}%" for value in results[-1]), flush=True)
    *_, noisy, corrected = means = np.mean(results, 0)
    print("mean", *(f"{value:6.1f}%" for value in means))
    print(f"the corrections win back {corrected - noisy:.1f} of the {clean - noisy:.1f} points lost")


def planted_copies(source: Path) -> None:
    """Copies are 30 to 90% of the size, in JPEG of quality 30 to 85. Labels play no part in finding them."""
    generator, paths = np.random.default_rng(1), sorted(source.rglob("*.jpg"))
    with tempfile.TemporaryDirectory() as scratch:
        for index, path in enumerate(paths):
            shutil.copy(path, Path(scratch, f"{index}.jpg"))
        for index in generator.choice(len(paths), COPIES, replace=False):
            with Image.open(paths[index]) as image:
                size = np.round(np.array(image.size) * generator.uniform(0.3, 0.9)).astype(int).tolist()
                image.resize(size).save(Path(scratch, f"{index}.copy.jpg"), quality=int(generator.integers(30, 86)))
        pool = auditing.read({"dataset-path": scratch})
        pool = pool.with_images(near_copies.with_keys(pool.data, pool.images))
        pairs = [[pool.paths[row].partition(".")[0] for row in (x.row, x.other)] for x in copies.find(pool)]
    found, others = sum(a == b for a, b in pairs), len({name for pair in pairs if pair[0] != pair[1] for name in pair})
    print(f"{source}: {found} of {COPIES} copies found; {others} of {len(paths)} other images called duplicates")


def search_time(count: int) -> None:
    """The vectors' variance falls along their axes, as that of thumbnails does. A hundredth have a near copy."""
    generator, planted = np.random.default_rng(0), count // 100
    vectors = generator.standard_normal((count, 64), np.float32) * (118 / np.arange(1, 65, dtype=np.float32) ** 0.5)
    vectors[:planted] = vectors[-planted:] + generator.normal(0, 1.5, (planted, 64))
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    rows, _ = neighbours.nearest(vectors.clip(-127, 127).astype(np.int8), near_copies.MAX_COPIES)
    seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
    found = (rows[:planted, 0] == np.arange(count - planted, count)) | (rows[-planted:, 0] == np.arange(planted))
    print(f"{count:,} vectors: {seconds:.1f} CPU s, {1e6 * seconds / count:.0f} µs each; {found.mean():.1%} found")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--labels", metavar="FOLDER", type=Path)
    parser.add_argument("--copies", metavar="FOLDER", type=Path, nargs="+", default=[])
    parser.add_argument("--vectors", metavar="N", type=int, nargs="+", default=[])
    arguments, flags = parser.parse_known_args()
    if arguments.labels:
        wrong_labels(arguments.labels, flags)
    for source in arguments.copies:
        planted_copies(source)
    for count in arguments.vectors:
        search_time(count)


if __name__ == "__main__":
    main()
