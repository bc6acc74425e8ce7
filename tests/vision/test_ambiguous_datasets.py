"""Dataset layouts that are easy to misread. Each is read correctly or refused, and similar valid ones still work."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.datasets import encoded, write_tar
from treadle.errors import InputError
from treadle.vision.data import sources
from treadle.vision.data.formats import folders
from treadle.vision.data.reading import Reading

pytestmark = pytest.mark.usefixtures("own_cache")

NOISE = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
PHOTO, MASK = encoded(NOISE), encoded(NOISE // 128 * 255)
PETS = "cat/0.png cat/1.png dog/2.png dog/3.png"
DAYS = {"day1/0.png": "cat", "day1/1.png": "dog", "day2/2.png": "cat", "day2/3.png": "dog"}


@pytest.fixture
def write(tmp_path):
    def files(paths, content=PHOTO):
        for path in paths.split():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(content.encode() if isinstance(content, str) else content)

    return files


@pytest.fixture
def find(tmp_path):
    return lambda name="", **options: sources.find(tmp_path / name, None, **options)


def table(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def labels_by_path(data, images):
    names = (path.removeprefix(f"{data.root}/") for path in images.take(...))
    return {name: data.class_names[label] for name, label in zip(names, images.labels, strict=True)}


def training_labels(data):
    return labels_by_path(data, data.training)


def folder_labels(paths):
    return {path: path.partition("/")[0] for path in paths.split()}


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("test_guesses.csv", "path,label,probability,p(cat),p(dog)"),
        ("test.csv", "path,label,probability,p(cat),p(dog)"),
        ("val-scored.csv", "path,label,prediction,probability,loss"),
        ("test_labels_predicted.csv", "path,label"),
        ("test_results.csv", "path,label"),
        ("sample_submission.csv", "id,label"),
    ],
)
def test_a_predictions_file_is_ignored_unless_it_is_passed_as_the_dataset(name, header, write, find):
    write(PETS)
    write(name, table(header, [("cat/0.png", "dog"), ("cat/1.png", "cat")]))
    assert training_labels(find()) == folder_labels(PETS)
    write("train.csv", table("path,label", folder_labels(PETS).items()))
    assert (len((data := find()).training), data.validation, data.test) == (4, None, None)
    assert name in data.notes[0]
    assert training_labels(find(name)) == {"cat/0.png": "dog", "cat/1.png": "cat"}


def test_predictions_that_may_have_been_corrected_are_refused(write, find, tmp_path):
    write("day1/0.png day1/1.png")
    write("out.csv", table("path,label,probability", DAYS.items()))
    with pytest.raises(InputError, match=r"out\.csv holds predictions"):
        find()
    write("day2/2.png day2/3.png")
    with pytest.raises(InputError, match=r"out\.csv labels day1/0\.png as 'cat'"):
        find()
    (tmp_path / "out.csv").rename(tmp_path / "train.csv")
    assert training_labels(find()) == DAYS
    write("val.csv", table("path,label,probability", DAYS.items()))
    with pytest.raises(InputError, match=r"val\.csv holds a model's predictions"):
        find()


@pytest.mark.parametrize("run", ["first", "runs/first"])
def test_a_new_run_directory_is_not_a_class(run, write, find):
    write(PETS)
    write("cat/config.yaml cat/.lock", "")
    for name in (".lock", "config.yaml", "split.csv", "checkpoints/state"):
        write(f"{run}/{name}", table("path,label,split,fold", [("cat/0.png", "dog", "train", 0)]))
        assert training_labels(find()) == folder_labels(PETS)


def test_the_labels_of_the_test_images_are_not_trained_on(write, find):
    write("train/cat/0.png train/dog/1.png test/0.png test/1.png")
    write("test_labels.csv", table("path,label", [("test/0.png", "dog"), ("test/1.png", "cat")]))
    assert training_labels(find()) == {"train/cat/0.png": "cat", "train/dog/1.png": "dog"}


def test_an_unlabelled_test_folder_beside_classes_and_val_is_not_a_class(write, find):
    write(f"{PETS} val/cat/0.png test/0.png")
    assert find().class_names == ("cat", "dog")


def test_metadata_csv_gives_the_labels_if_it_lists_every_image(write, find):
    write(" ".join(DAYS))
    write("metadata.csv", table("file_name,label", DAYS.items()))
    assert training_labels(find()) == DAYS
    write("day2/4.png")
    with pytest.raises(InputError, match="pass the list as the dataset"):
        find()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train/annotations.tsv", table("image,class", DAYS.items()).replace(",", "\t")),
        ("train/metadata.jsonl", "\n".join(json.dumps({"file_name": k, "label": v}) for k, v in DAYS.items())),
        ("metadata.csv", table("file_name,category", [(f"train/{k}", v) for k, v in DAYS.items()])),
        ("train/day1/info.csv", "0.png,cat\n1.png,dog"),
        ("names.csv", "file,label\n0.png,cat\n2.png,dog"),
        ("swapped.csv", "file,label\n0.png,day2\n2.png,day1"),
        ("latin.csv", "file,label\n0.png,bébé\n1.png,dog".encode("cp1252")),
    ],
)
def test_a_list_that_disagrees_with_the_folders_is_refused(name, text, write, find):
    write(" ".join(f"train/{path}" for path in DAYS) + " val/day1/4.png")
    write(name, text)
    with pytest.raises(InputError, match=rf"{name} labels train/day1/0\.png as .*, but its class folder is 'day1'"):
        find()


@pytest.mark.parametrize(
    "text",
    [
        "file_name,label\ncat/0.png,Cat\ndog/2.png,dogs\ndog/3.png,",
        "file_name,label\ncat/0.png,1\ncat/1.png,1\ndog/2.png,0",
        "file_name,text\ncat/0.png,a cat asleep",
        "filename,class,xmin\ncat/0.png,ear,1\ncat/0.png,eye,2",
        "id,label\n0,cat\n1,dog",
        "path,label\nelsewhere/0.png,bird",
    ],
)
def test_a_list_that_agrees_or_is_unrelated_keeps_the_folder_labels(text, write, find):
    write(PETS)
    write("metadata.csv", text)
    assert training_labels(find()) == folder_labels(PETS)


@pytest.mark.parametrize(("link", "target"), [("cat/all", "."), ("cat/all", ".."), ("all", "."), ("cat/a/b", "cat")])
def test_a_symlink_to_an_ancestor_folder_is_not_followed(link, target, write, find, tmp_path):
    write(" ".join(f"data/{path}" for path in PETS.split()))
    (path := tmp_path / "data" / link).parent.mkdir(exist_ok=True)
    path.symlink_to(tmp_path / "data" / target)
    assert training_labels(find("data")) == folder_labels(PETS)
    assert len(folders.list_images(tmp_path / "data/cat", [])) == 2


@pytest.mark.parametrize("link", ["train/cat/more", "train/puppy"])
@pytest.mark.parametrize("target", ["train/dog", "train/dog/young", "val/cat"])
def test_a_link_to_another_class_or_set_is_refused(link, target, write, find, tmp_path):
    write("train/cat/0.png train/dog/young/0.png val/cat/0.png")
    (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.raises(InputError, match=f"{link} .*; remove the link"):
        find()


def test_links_to_images_kept_elsewhere_are_followed(write, find, tmp_path):
    write("store/cats/0.png store/more/1.png data/dog/2.png")
    for link, target in {"data/cat": "store/cats", "store/cats/more": "store/more", "store/more/up": "data"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert training_labels(find("data")) == folder_labels("cat/0.png cat/more/1.png dog/2.png")


def test_a_link_to_itself_is_an_unreadable_image(write, find, tmp_path):
    write(PETS)
    for name in ("cat/loop.png", "loop"):
        (tmp_path / name).symlink_to(tmp_path / name)
    assert str(tmp_path / "cat/loop.png") in folders.list_images(tmp_path, [])
    with pytest.raises(InputError, match=r"loop\.png cannot be read"):
        find()
    assert training_labels(find(skip_unreadable=True)) == folder_labels(PETS)


@pytest.mark.parametrize(
    "copy", ["pets/cat/0.png pets/dog/0.png", "old/v1/Cat/0.png old/v1/Dog/0.png", "pets/cat/0.png"]
)
def test_a_copy_of_the_dataset_inside_it_is_refused(copy, write, find):
    write(f"{PETS} {copy}")
    with pytest.raises(InputError, match="looks like a copy of the dataset"):
        find()


@pytest.mark.parametrize(
    "paths",
    [
        "cat/day1/0.png cat/day2/0.png dog/day1/0.png",
        "cat/cat/0.png dog/dog/0.png",
        "0/1/a.png 0/2/a.png 1/3/a.png 2/4/a.png",
        "A/0.png a/0.png",
        "face/0.png mask/0.png mask/0_mask.png",
        "alice/0.png alice/0_mask.png bob/mask/0.png bob/plain/0.png",
    ],
)
def test_folders_that_only_resemble_copies_or_masks_are_read_in_full(paths, write, find):
    write(paths)
    assert training_labels(find()) == folder_labels(paths)


@pytest.mark.parametrize("twin", ["Café", "cafe\u0301", "café."])
def test_two_spellings_of_a_class_are_refused_in_folders_and_shards(twin, write, find, tmp_path):
    write(f"folders/café/0.png folders/{twin}/0.png")
    write_tar(tmp_path / "a.tar", {"0.png": PHOTO, "0.cls": "café".encode(), "1.png": PHOTO, "1.cls": twin.encode()})
    for name in ("folders", "a.tar"):
        with pytest.raises(InputError, match="may be one class"):
            find(name)


@pytest.mark.parametrize("label", ["NA", "nan", "NaN", "<NA>", "N/A", "NULL", "None", "\\N"])
def test_a_missing_value_marker_is_refused_as_a_label(label, write, find, tmp_path):
    write("0.png")
    write("labels.csv", f'path,label,note\n0.png,cat\n0.png,"{label}"\n0.png,{label},"{label}"')
    with pytest.raises(InputError, match=r"line 4: the label .* stands for a missing value"):
        find()
    write_tar(tmp_path / "a.tar", {"0.png": PHOTO, "0.cls": b"cat", "1.png": PHOTO, "1.cls": label.encode()})
    with pytest.raises(InputError, match=r"1\.png in .* stands for a missing value"):
        find("a.tar")


@pytest.mark.parametrize(
    "rows", ['0.png,cat\n0.png,"NA"', "0.png,ZA\n0.png,NA", "0.png,cat\nNA/0.png,NA", "0.png,Mild\n0.png,None"]
)
def test_a_class_may_be_named_like_a_missing_value(rows, write, find):
    write("0.png NA/0.png")
    write("labels.csv", rows)
    assert len(find().class_names) == 2


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("scans/{}.png", "Lung_Masks/m{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}.png", "{}_mask_1.png"),
        ("{}_img.png", "{}_seg.png"),
    ],
)
def test_segmentation_masks_are_left_out(image, mask, write, find):
    images, masks = (" ".join(f"{c}/{name.format(n)}" for c in "ab" for n in "01") for name in (image, mask))
    write(images)
    write(masks, MASK)
    data = find()
    assert training_labels(data) == folder_labels(images)
    assert data.notes[0].endswith(" and 3 more: detected as a segmentation mask")
    assert training_labels(find(reading=Reading(legacy=True))) == folder_labels(
        f"{images} {masks}"
    )  # Format 1 kept the masks.


def test_a_few_drawings_that_are_named_like_masks_are_kept(write, find):
    write("car/a.png car/b.png car/c.png bus/d.png")
    write("car/ford_gt_1.png", MASK)
    assert len(find().training) == 5


def test_a_class_folder_of_masks_is_refused(write, find):
    write(PETS)
    write("masks/0.png masks/2.png", MASK)
    with pytest.raises(InputError, match="masks holds segmentation masks"):
        find()


SPLITS = {
    "is_valid": ("False", "True", None),
    "Is Val": ("", "x", None),
    "valid": ("0.0", "1.0", None),
    "is_training_image": ("1", None, "0"),
    "is_test": ("no", None, "yes"),
    "is_train,is_test": ("1,0", "0,0", "0,1"),
    "is_valid,is_test": ("0,0", "1,0", "0,1"),
    "split,is_valid": ("train,0", "val,1", "test,1"),
    "Usage": ("Training", "PublicTest", "PrivateTest"),
    "data set": ("train", "valid", "test"),
    "phase": ("", "val", "test"),
    "any heading": ("train set", "dev", "TEST"),
}


@pytest.mark.parametrize("heading", SPLITS)
@settings(max_examples=8)
@given(order=st.permutations([0, 0, 0, 0, 1, 2]))
def test_every_style_of_split_column_gives_the_same_sets(heading, order, tmp_path):
    rows = [(number, kind) for number, kind in enumerate(order) if SPLITS[heading][kind] is not None]
    for number, _ in rows:
        (tmp_path / f"{number}.png").write_bytes(PHOTO)
    cells = [(f"{number}.png", "cat", SPLITS[heading][kind]) for number, kind in rows]
    (tmp_path / "labels.csv").write_text(table(f"path,label,{heading}", cells))
    data = sources.find(tmp_path / "labels.csv", None)
    for kind, images in enumerate((data.training, data.validation, data.test)):
        assert list(labels_by_path(data, images) if images else []) == [
            f"{n}.png" for n, row_kind in rows if row_kind == kind
        ]


@pytest.mark.parametrize(
    ("heading", "cells", "message"),
    [
        ("is_valid", "0 0 maybe", "line 4: is_valid is 'maybe'"),
        ("is_valid", "1 1 0", "may mean usable"),
        ("partition", "0 1 2", "line 2: '0' is not a set"),
        ("phase", "train val holdout", "line 4: 'holdout' is not a set"),
        ("is_train,is_val", "1,0 1,1", "line 3: the columns is_train and is_val give different sets"),
        ("split,is_val", "train,1", "the columns split and is_val give different sets"),
        ("a,b", "train,val val,train", "the columns a and b give different sets"),
        ("test", "0 0 1", "may hold a test's result"),
        ("phase", "solid liquid", None),
        ("vehicle", "train bus car", None),
        ("train", "0 0 1", None),
        ("is_valid", "1 1", None),
    ],
)
def test_ambiguous_split_columns_are_refused_and_unrelated_ones_ignored(heading, cells, message, write, find):
    write("0.png")
    write("labels.csv", table(f"path,label,{heading}", [("0.png", "cat", cell) for cell in cells.split()]))
    if message is None:
        assert len(find().training) == len(cells.split())
    else:
        with pytest.raises(InputError, match=message):
            find()


def test_unlabelled_test_rows_beside_validation_rows_are_left_out(write, find):
    write("0.png")
    write("labels.csv", "path,label,split\n0.png,cat,train\n0.png,cat,val\n0.png,,test")
    assert (data := find()).test is None
    assert data.notes[0].endswith("it has no labels")
