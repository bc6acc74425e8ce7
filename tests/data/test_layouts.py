"""The same images give the same index in every layout, and a layout that cannot be read is refused by its cause."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data import layouts
from tests.data.layouts import BY_SET, CLASSES, EXPECTED, annotation, index, picture, put, put_csv, put_images, read
from treadle.errors import InputError
from treadle.vision.data import sources
from treadle.vision.data.reading import Reading


@pytest.mark.parametrize("write", layouts.LAYOUTS)
def test_every_layout_gives_the_same_index(write, tmp_path):
    options = write(root := tmp_path / "data") or {}
    data = read(root, **options)
    assert (data.task, data.class_names, index(data)) == ("single-label", CLASSES, EXPECTED)
    assert sources.peek_shape(root, Reading(**options)) == data.shape == (8, 8, 3)


@pytest.mark.parametrize(
    "text",
    [
        "0.png cat\n1.png sea lion\n",
        'image label\n0.png cat\n1.png "sea lion"\n',
        "My photos, by label\n\nphoto,animal\n0.png,cat\n1.png,sea lion\n",
        "cat\t0.png\nsea lion\t1.png\n",
        "0,cat\n1,sea lion\n",
        ",id,label\n7,0,cat\n8,1,sea lion\n",
        "id,label\n0.0,cat\nid,label\n1.0,sea lion\n",
        'path,label,notes\n0.png,cat,"two\nlines"\n1.PNG,sea lion,\n',
        "path,labels\n0.png,['cat']\n1.png,['sea lion']\n",
    ],
)
def test_lists_as_people_type_them(text, tmp_path):
    for number in range(2):
        put(tmp_path / f"images/{number}.png", picture(number))
    data = read(put(tmp_path / "list.txt", text))
    assert (data.class_names, data.training.labels.tolist()) == (("cat", "sea lion"), [0, 1])
    assert list(data.training.names()) == [f"{tmp_path}/images/{number}.png" for number in range(2)]


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ({"test.csv": "id\n0\n1\n"}, "test.csv"),
        ({"test.csv": "id,label\n0,\n1,\n"}, "test.csv"),
        ({"test.csv": "id,label\n0,-1\n1,-1\n"}, "test.csv"),
        ({"test.csv": "id,label\n" + "0,cat\n" * 20}, "test.csv"),
        ({"train.csv": "id,label,split\n0,cat,train\n1,dog,train\n0,,test\n"}, "marked test"),
        ({"train.csv": "id,label\ntrain/0,cat\ntrain/1,dog\ntest/0,\n"}, "marked test"),
        ({}, "test/"),
    ],
)
def test_unlabelled_test_rows_are_left_out_with_a_note(files, place, tmp_path):
    put_images(tmp_path, "{part}/{number}.png", BY_SET["train"] + BY_SET["test"])
    for name, text in ({"train.csv": "id,label\n0,cat\n1,dog\n"} | files).items():
        put(tmp_path / name, text)
    data = read(tmp_path)
    assert (len(data.training), list(data.sets)) == (2, ["train"])
    assert [place in note for note in data.notes] == [True]


@pytest.mark.parametrize(
    ("training", "unlabelled"),
    [("train/", "test/test"), ("train/", "val/images"), ("train/", "test/unknown"), ("", "test")],
)
def test_unlabelled_folders_are_left_out_with_a_note(training, unlabelled, tmp_path):
    put_images(tmp_path, training + "{label}/{number}.png", BY_SET["train"])
    put(tmp_path / unlabelled / "0.png", picture(0))
    data = read(tmp_path)
    assert index(data) == {"train": EXPECTED["train"]}
    assert ["no class folders" in note for note in data.notes] == [True]


@pytest.mark.parametrize("rival", ["test", "masks"])
def test_a_missing_image_is_not_replaced_by_its_namesake(rival, tmp_path):
    for number in range(3):
        put(tmp_path / f"train/{number}.png", picture(number))
        put(tmp_path / f"{rival}/{number}.png", picture(9))
    (tmp_path / "train/1.png").unlink()
    put(tmp_path / "train.csv", "id,label\n0,cat\n1,dog\n2,dog\n")
    with pytest.raises(InputError, match="1 cannot be read: No such file"):
        read(tmp_path)
    assert len(sources.find(tmp_path, None, skip_unreadable=True).training) == 2


def test_a_table_of_class_names_is_no_list_of_images(tmp_path):
    for number in range(4):
        put(tmp_path / f"{number // 2}/{number}.png", picture(number))
    put(tmp_path / "labels.csv", "id,label\n0,cat\n1,dog\n")
    assert read(tmp_path).training.labels.tolist() == [0, 0, 1, 1]


def test_label_studio_gives_several_choices_and_numbers_and_leaves_out_ties(tmp_path):
    number = {"from_name": "age", "type": "number", "value": {"number": 2.5}}
    done = [[annotation("sea", "sky")], [annotation("sky")], [annotation("sea"), annotation("sky")]]
    done.append([annotation("sky"), annotation("sea", ground_truth=True)])
    for each in (each for annotations in done for each in annotations):
        each["result"].append(number)
    tasks = [{"data": {"image": f"s3://b/{n}.png"}, "annotations": each} for n, each in enumerate(done)]
    for n in range(4):
        put(tmp_path / f"{n}.png", picture(n))
    put(tmp_path / "export.json", json.dumps(tasks))
    data = read(tmp_path, label_columns=("animal",))
    assert (data.task, data.training.labels.tolist()) == ("multi-label", [[1, 1], [0, 1], [1, 0]])
    assert "annotators disagree" in data.notes[0]
    assert read(tmp_path, label_columns=("age",), task="regression").training.labels.tolist() == [[2.5]] * 3


def test_a_set_of_roboflows_may_lack_a_class(tmp_path):
    layouts.roboflow(tmp_path)
    put_csv(tmp_path / "test/_classes.csv", ["filename", "cat"], [(f"0_png.rf.{'a' * 32}.png", 1)])
    assert read(tmp_path).test.labels.tolist() == [CLASSES.index("cat")]


def test_parquet_test_rows_without_labels_are_left_out_and_a_missing_shard_is_refused(tmp_path):
    layouts.put_parquet(tmp_path / "train-00000-of-00001.parquet", BY_SET["train"])
    layouts.put_parquet(tmp_path / "test-00000-of-00001.parquet", [x._replace(label="") for x in BY_SET["test"]])
    assert index(read(tmp_path)) == {"train": EXPECTED["train"]}
    (tmp_path / "train-00000-of-00001.parquet").rename(tmp_path / "train-00000-of-00002.parquet")
    with pytest.raises(InputError, match="number 1 is missing"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"labels.csv": "path,age,sex\n0.png,3,m"}, {}, "labels in age, sex; choose with --label-column"),
        ({"labels.csv": "scan,kind\nabc,x\ndef,y"}, {}, "columns scan, kind; .* --path-column"),
        ({"labels.csv": "left,right,label\n0.png,0.png,x"}, {}, "images in left, right; .* --path-column"),
        ({"labels.csv": "path,kind\n0.png,x"}, {"label_columns": ("kinds",)}, "no column 'kinds' .* did you mean kind"),
        ({"labels.csv": "path,label,label\n0.png,x,y"}, {}, "2 columns named label"),
        ({"labels.csv": "id,label\n7,x"}, {}, "such as '7', is found .* --image-dir"),
        ({"labels.csv": "url,label\nhttps://example.com/7.png,x"}, {}, "download them"),
        ({"labels.csv": "id,label\n0,x", "0.jpg": ""}, {}, r"line 2: '0' may be 0\.jpg or 0\.png"),
        ({"labels.csv": 'path,label,note\n0.png,x,"a\n0.png,y,b"'}, {}, "line 2: a cell runs on"),
        ({"labels.csv": "id,label\n1,x\n2,x", **{f"{x}/{n}.png": "" for x in "ab" for n in "12"}}, {}, "--image-dir"),
        ({"labels.csv": "".join(f"0.png,{n}\n" for n in range(101))}, {}, "looks like a row's number"),
        (
            {"train.csv": "id,label,site\n0,x,a", "val.csv": "id,label\n0,x"},
            {"group_column": "site"},
            "no column 'site'",
        ),
        ({"labels.xlsx": ""}, {}, "save it as CSV"),
        ({"train.parquet": "PAR1"}, {}, "damaged, cut short or not parquet"),
        ({"train.parquet": "version https://git-lfs.github.com/spec/v1"}, {}, "git lfs pull"),
        ({"metadata.jsonl": '{"file_name": "0.png", "label": "x"}\n{"file'}, {}, "line 2 is not valid JSON"),
        ({"metadata.jsonl": '{"file_name": "0.png", "objects": {"bbox": [1]}}'}, {}, "boxes or other structures"),
        ({"a/train.parquet": "", "b/train.parquet": ""}, {}, r"only files such as train\.parquet; .* pass it"),
        ({"a/0.png": "", "b/0.png": ""}, {"label_columns": ("x",)}, "--label-column needs a list"),
        ({"a/0.png": "", "b/0.png": ""}, {"group_column": "x"}, "use --group-pattern"),
    ],
)
def test_a_refusal_names_the_cause_and_the_cure(files, options, message, tmp_path):
    for name, text in ({"0.png": ""} | files).items():
        put(tmp_path / name, text or picture(0))
    with pytest.raises(InputError, match=message):
        read(tmp_path, **options)


WORDS = st.sampled_from(["0.png", "1", "id", "label", "a", "0", "0.5", "train", "split", *',,,;"\n\n\n \t[]#\0'])
JSON = st.recursive(
    st.none() | st.floats() | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.sampled_from(["data", "annotations"]), inner)
    ),
    max_leaves=8,
)


@given(text=st.lists(WORDS, max_size=25).map("".join), value=st.lists(JSON, max_size=3), data=st.data())
def test_any_list_is_read_or_raises_input_error(text, value, data, tmp_path):
    put(tmp_path / "0.png", picture(0))
    task = data.draw(st.sampled_from([None, "single-label", "multi-label", "regression"]))
    rows = json.dumps([{"path": "0.png", "label": label} for label in value])
    for name, content in {
        "a.csv": text,
        "b.csv": f"path,label\n0.png,{text}",
        "c.json": json.dumps(value),
        "d.json": rows,
    }.items():
        try:
            found = read(put(tmp_path / name, content), task=task)
        except InputError:
            continue
        assert len(found.training) > 0
