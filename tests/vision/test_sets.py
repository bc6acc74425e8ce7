"""Which files become the training, validation and test sets."""

import numpy as np
import pytest

from tests.datasets import encoded, write_folders, write_idx, write_records, write_tar
from treadle.errors import InputError
from treadle.vision.data import sources

pytestmark = pytest.mark.usefixtures("own_cache")

PIXELS = np.zeros((4, 4), np.uint8)
IMAGE = encoded(PIXELS)


def as_folders(root, set_name, labels):
    write_folders(root, {f"{set_name}/{label}": 1 for label in labels})
    return f"{set_name}/"


def as_list(root, set_name, labels):
    (root / "a.png").write_bytes(IMAGE)
    (root / f"{set_name}.csv").write_text("path,label\n" + "".join(f"a.png,{label}\n" for label in labels))
    return f"{set_name}.csv"


def as_rows(root, set_name, labels):
    (root / "a.png").write_bytes(IMAGE)
    with (root / "labels.csv").open("a") as file:
        file.write(
            "path,label,split\n" * (set_name == "train") + "".join(f"a.png,{label},{set_name}\n" for label in labels)
        )
    return f"the rows of labels.csv marked {set_name}"


def as_tars(root, set_name, labels):
    for number, label in enumerate(labels):
        write_tar(root / f"{set_name}-{number:03}.tar", {"0.png": IMAGE, "0.cls": b"%d" % label})
    return f"{set_name}-*.tar ({len(labels)} shards)" if len(labels) > 1 else f"{set_name}-000.tar"


def as_records(root, set_name, labels):
    write_records(root / f"{set_name}.tfrecord", [{"image/encoded": IMAGE, "image/class/label": n} for n in labels])
    return f"{set_name}.tfrecord"


def as_idx(root, set_name, labels):
    write_idx(root / f"{set_name}-images-idx3-ubyte", np.stack([PIXELS] * len(labels)))
    write_idx(root / f"{set_name}-labels-idx1-ubyte", np.array(labels))
    return f"{set_name}-images-idx3-ubyte"


formats = pytest.mark.parametrize("write", [as_folders, as_list, as_rows, as_tars, as_records, as_idx])


@formats
def test_the_test_set_is_found_with_or_without_a_validation_set(write, tmp_path):
    places = {"train": write(tmp_path, "train", [0, 1, 2]), "test": write(tmp_path, "test", [1, 2])}
    data = sources.find(tmp_path, None)
    assert (data.validation, data.test.labels.tolist(), data.places) == (None, [1, 2], places)
    places["validation"] = write(tmp_path, "val", [0])
    data = sources.find(tmp_path, None)
    assert (data.validation.labels.tolist(), data.test.labels.tolist(), data.places) == ([0], [1, 2], places)


@formats
def test_a_faulty_test_set_stops_a_run_only_if_there_is_no_validation_set(write, tmp_path):
    write(tmp_path, "train", [0, 1])
    location = write(tmp_path, "test", [7])
    with pytest.raises(InputError, match="7"):
        sources.find(tmp_path, None)
    write(tmp_path, "val", [0])
    data = sources.find(tmp_path, None)
    assert (data.test, list(data.places)) == (None, ["train", "validation"])
    assert data.notes[-1].startswith(f"the test set, {location}, is not used: ")


def test_an_unreadable_test_image_is_skipped_or_leaves_the_set_out(tmp_path):
    write_folders(tmp_path, {"train/a": 1, "train/b": 1, "test/a": 2})
    (tmp_path / "test/a/000.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"000\.png is not an image"):
        sources.find(tmp_path, None)
    data = sources.find(write_folders(tmp_path, {"val/a": 1}), None)
    assert data.test is None
    assert "000.png is not an image" in data.notes[0]
    data = sources.find(tmp_path, None, skip_unreadable=True)
    assert (len(data.test), len(data.skipped)) == (1, 1)


@pytest.mark.parametrize(
    ("folders", "places"),
    [
        ("a b", {"train": "the class folders"}),
        ("a b dev/a Test/b", {"train": "the class folders", "validation": "dev/", "test": "Test/"}),
        ("a/train a/val b/train b/test", {"train": "*/train/", "validation": "*/val/", "test": "*/test/"}),
        ("train/a train/b train_val/a test/a", {"train": "train/", "test": "test/"}),
        ("train/a train/b val/a test", {"train": "train/", "validation": "val/"}),
    ],
)
def test_class_folders_report_where_each_set_was_found(folders, places, tmp_path):
    assert sources.find(write_folders(tmp_path, dict.fromkeys(folders.split(), 1)), None).places == places
