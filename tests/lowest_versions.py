"""Checks that pyproject.toml's lower bounds are installed, and uses each of those libraries through treadle's commands.

`make test-lowest` runs this in an environment of its own. It downloads nothing, and Weights & Biases stays offline.
"""

import contextlib
import io
import json
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import safetensors.torch
import timm
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image

from tests.datasets import write_records
from tests.transfer.backbones import CLASSES, save_backbone, write_photos
from treadle.cli.main import main
from treadle.vision.data.similarity import neighbours

HEIC = Path(__file__).parent.absolute() / "data" / "heic"
BRIEF = ["--epochs", "1", "--batch-size", "4", "--precision", "32.32"]


def check_versions():
    """The resolver takes a later version without complaint if another library needs one. That bound is then false."""
    requirements = [x for x in map(Requirement, metadata.requires("treadle")) if "win32" not in str(x.marker)]
    bounds = {each.name: x.version for each in requirements for x in each.specifier if x.operator == ">="}
    installed = {name: Version(metadata.version(name)).public for name in bounds}
    higher = [f"{name}>={installed[name]}" for name in bounds if Version(installed[name]) != Version(bounds[name])]
    assert not higher, f"the stated lowest versions cannot be installed; state {', '.join(higher)}"


def treadle(*argv):
    print("treadle", *argv, flush=True)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(list(map(str, argv)))
    assert status == 0, output.getvalue()
    return output.getvalue()


def probabilities(model):
    rows = map(json.loads, treadle("predict", model, "photos", "--format", "jsonl").splitlines())
    return np.array([list(row["probabilities"].values()) for row in rows])


def train_predict_export(run, *flags):
    treadle("train", *flags, *BRIEF, "--run-dir", run)
    expected = probabilities(run)
    assert expected.shape == (len([*Path("photos").glob("*/*")]), len(CLASSES))
    treadle("export", run, "--to", f"{run}.onnx")
    np.testing.assert_allclose(probabilities(f"{run}.onnx"), expected, atol=1e-3)
    treadle("export", run, "--to", f"{run}-int8.onnx", "--int8")
    np.testing.assert_allclose(probabilities(f"{run}-int8.onnx"), expected, atol=0.1)
    return expected


def write_datasets():
    """Write the same images as folders of JPEG and PNG files, as Parquet and as TFRecords."""
    for path in write_photos(Path("photos")).glob("*/00[0-5].png"):
        Image.open(path).save(path.with_suffix(".jpg"))
        path.unlink()
    rows = [(path.read_bytes(), path.parent.name) for path in sorted(Path("photos").glob("*/*"))]
    for folder in "parquet", "records":
        Path(folder).mkdir()
    table = pa.Table.from_pylist([{"image": {"bytes": image}, "label": label} for image, label in rows])
    pyarrow.parquet.write_table(table, "parquet/train.parquet")
    examples = [{"image/encoded": image, "image/class/label": CLASSES.index(label)} for image, label in rows]
    write_records(Path("records/train.tfrecord"), examples)


def check_transformers():
    weights = save_backbone(Path("dinov2"))
    found = train_predict_export("default", "photos", "--weights", weights, "--tensorboard", "--wandb")
    assert (found.argmax(1) == np.repeat(range(len(CLASSES)), len(found) // len(CLASSES))).mean() > 0.9
    assert [*Path("default/tensorboard").iterdir()]
    assert [*Path("default/wandb").glob("offline-run-*/*.wandb")]
    treadle("predict", "default", HEIC)
    treadle("evaluate", "default")


def check_audit():
    shutil.copytree("photos", "audited")
    shutil.copy("photos/red/006.png", "audited/blue/copy.png")
    lines = treadle("audit", "audited", "--weights", "dinov2", "--format", "jsonl", "--report", "audit.html")
    assert ("blue/copy.png", "conflict") in [(x["path"], x["problem"]) for x in map(json.loads, lines.splitlines())]
    # The audit uses USearch only for more images than are worth writing here.
    vectors = np.random.default_rng(0).integers(-100, 100, (4200, 8), np.int8).repeat(2, 0)
    assert (neighbours.nearest(vectors, 1)[0][:, 0] == np.arange(len(vectors)) ^ 1).mean() > 0.99


def check_keras():
    train_predict_export("keras", "parquet", "--model-name", "toy_model_bn", "--image-size", "40")


def check_timm():
    model, folder = timm.create_model("test_efficientnet"), Path("efficientnet")
    folder.mkdir()
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "test_efficientnet", "num_classes": 1000, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    treadle("train", "records", "--weights", folder, "--image-size", "32", *BRIEF, "--run-dir", "timm")
    assert len(probabilities("timm"))


if __name__ == "__main__":
    check_versions()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
        write_datasets()
        check_transformers()
        check_audit()
        check_keras()
        check_timm()
    print("the lowest versions work")
