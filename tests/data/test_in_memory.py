"""Frames, Hugging Face datasets and lists give the index that the same images give as files."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.data import layouts
from tests.data.layouts import BY_SET, CLASSES, EXPECTED, ROWS, index, read
from treadle.errors import InputError
from treadle.vision.data import in_memory
from treadle.vision.data.loading import decode
from treadle.vision.data.reading import Reading

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)


def stored(data, labels=None, groups=None, **options):
    return read(in_memory.to_list(data, labels, groups, Reading(**options)), **options)


def path_of(row):
    return f"{row.part}/{row.label}/{row.number}.png"


def hugging_face(rows):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES[::-1])})
    images = [{"bytes": row.content, "path": None} if row.number % 2 else path_of(row) for row in rows]
    dataset = datasets.Dataset.from_dict({"image": images, "label": [row.label for row in rows]}, features)
    return dataset.shuffle(seed=0)


def by_set(make):
    return lambda: {part: make(rows) for part, rows in BY_SET.items()}


FORMS = {
    "frame": lambda: pd.DataFrame(
        {"photo": map(path_of, ROWS), "kind": [x.label for x in ROWS], "split": [x.part for x in ROWS]}
    ),
    "frames of ids": by_set(
        lambda rows: pd.DataFrame({"id": [x.number for x in rows], "label": [x.label for x in rows]}).assign(
            id=lambda x: x.label + "/" + x.id.astype(str)
        )
    ),
    "frames by file name": by_set(
        lambda rows: pd.DataFrame({"label": pd.Categorical(x.label for x in rows)}, [*map(path_of, rows)])
    ),
    "hugging face": by_set(hugging_face),
    "two lists": by_set(lambda rows: ([*map(path_of, rows)], [row.label for row in rows])),
    "pairs": by_set(lambda rows: [(row.content, row.label) for row in rows]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_index(form, tmp_path, monkeypatch):
    layouts.class_folders(tmp_path)
    monkeypatch.chdir(tmp_path)
    data = stored(FORMS[form]())
    assert (data.class_names, index(data)) == (CLASSES, EXPECTED)


def test_pixels_are_kept_and_an_unchanged_image_is_its_file(tmp_path):
    Image.fromarray(PIXELS[0]).save(path := tmp_path / "0.jpg")
    with Image.open(path) as same, Image.open(path) as changed:
        changed.putpixel((0, 0), (1, 2, 3))
        given = [same, changed, PIXELS[2], Image.open(io.BytesIO(ROWS[0].content))]
        items = stored(given, np.array([0, 1, 0, 1])).training.items
        assert [item == str(path) for item in items] == [True, False, False, False]
        for item, image in zip(items, given, strict=True):
            np.testing.assert_array_equal(decode.load(item, None)[0], np.asarray(image))


@pytest.mark.parametrize(
    ("labels", "task", "names", "expected"),
    [
        ([["a"], {"b", "a"}, [], ("b",)], None, ("a", "b"), [[1, 0], [1, 1], [0, 0], [0, 1]]),
        (np.array([[1, 0], [1, 1], [0, 0], [0, 1]], bool), None, ("0", "1"), [[1, 0], [1, 1], [0, 0], [0, 1]]),
        (pd.DataFrame({"a": [1, 1, 0, 0], "b": [0, 1, 0, 1]}), None, ("a", "b"), [[1, 0], [1, 1], [0, 0], [0, 1]]),
        (np.float32([0.1, 2, 3, 4]), "regression", ("label",), [[0.1], [2], [3], [4]]),
        (np.arange(8).reshape(4, 2), "regression", ("0", "1"), [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (pd.Series(["NA", "b", "b", "NA"], [3, 2, 1, 0]), None, ("NA", "b"), [0, 1, 1, 0]),
    ],
)
def test_labels_of_every_kind(labels, task, names, expected):
    data = stored(PIXELS, labels, [7, 7, 8, 8], task=task)
    assert (data.class_names, data.training.labels.tolist()) == (names, expected)
    assert [data.group_names[group] for group in data.training.groups] == ["7", "7", "8", "8"]


def test_new_labels_share_the_stored_images():
    first, second = (in_memory.to_list(PIXELS, labels, None, Reading()) for labels in ([*"aabb"], [*"abab"]))
    assert first != second
    assert list(first.parent.parent.iterdir()) == [second.parent]


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (PIXELS, [0, 1], "4 images, but 2 labels"),
        (PIXELS, "kind", "to name a column, use label_column="),
        (PIXELS, pd.Series([0, 1, None, 0], dtype="Int64"), "row 3: the label is missing"),
        (PIXELS, np.arange(8).reshape(4, 2), "add --task regression .* --task multi-label"),
        (PIXELS, None, "pass labels="),
        (PIXELS / 255, [0, 1, 0, 1], "row 1: an image is a path, a PIL image, or a uint8 array"),
        ([], [], "no images"),
        (3, None, "not 3"),
        (["gone.png"], ["a"], "image_dir="),
        (
            pd.DataFrame({"image": [*PIXELS], "label": ["a", "b", None, "a"]}),
            None,
            "^the data, row 3: the label is missing",
        ),
    ],
)
def test_bad_data_is_refused_in_the_callers_terms(data, labels, message):
    def load():
        with in_memory.errors_by_row(listed := in_memory.to_list(data, labels, None, Reading())):
            read(listed)

    with pytest.raises(InputError, match=message):
        load()
