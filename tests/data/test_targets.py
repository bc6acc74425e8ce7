"""Which task a list's labels give, and how they are encoded."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.layouts import picture, put, read
from treadle.errors import InputError
from treadle.vision.data.reading import Reading

NAMES = ("miner", "phoma", "rust")
FLAGS = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]]


def joined(flags, separator):
    return separator.join(name for name, flag in zip(NAMES, flags, strict=True) if flag)


@settings(max_examples=5)
@given(extra=st.lists(st.lists(st.integers(0, 1), min_size=3, max_size=3), max_size=4))
@pytest.mark.parametrize(
    ("header", "write"),
    [
        *(("label", lambda flags, x=x: f'"{joined(flags, x)}"') for x in (" ", ";", "|", ", ", "+")),
        ("tags", lambda flags: f'"{joined(flags, " ").split()}"'),
        ("tags", lambda flags: str(np.array(joined(flags, " ").split()))),
        ("rust,phoma,miner", lambda flags: ",".join(map(str, flags[::-1]))),
        *(
            ("miner,phoma,rust", lambda flags, x=x: ",".join(x[flag] for flag in flags))
            for x in (("FALSE", "True"), ("", "x"), ("-1", "1"), ("0.0", "1.0"), ("no", "Yes"))
        ),
    ],
)
def test_every_way_to_write_several_labels_gives_the_same_flags(header, write, extra, read_cells):
    data = read_cells(header, [write(flags) for flags in FLAGS + extra])
    assert (data.task, data.class_names, data.training.labels.dtype) == ("multi-label", NAMES, np.uint8)
    assert data.training.labels.tolist() == FLAGS + extra


@pytest.mark.parametrize("task", [None, "multi-label"])
@pytest.mark.parametrize("stray", ["miner, rust", "miner;rust"])
def test_one_cell_with_another_separator_does_not_change_how_the_rest_are_read(stray, task, read_cells):
    data = read_cells("tags", [*(joined(flags, " ") for flags in FLAGS), f'"{stray}"'], task=task)
    assert (data.class_names, data.training.labels.tolist()) == (NAMES, [*FLAGS, [1, 0, 1]])


@pytest.mark.parametrize(
    "cells",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["hot dog", "dog"],
        ["hot dog", "not hot dog"],
        ["red shirt", "red hat", "blue shirt", "blue hat", "red top hat", "blue top hat", "green hat", "green shirt"],
        ['"tench, Tinca tinca"', '"goldfish, Carassius auratus"'],
        ["T-shirt/top", "Shirt", "fish & chips"],
        [str(n) for n in range(30)],
        ["3", "17", "250"] * 2,
        ["-1", "0", "1"],
        ["?", "!", "a"],
        ["20 km/h", "30 km/h", "stop"],
    ],
)
def test_ordinary_class_names_stay_classes(cells, read_cells):
    data = read_cells("label", cells)
    assert (data.task, set(data.class_names)) == ("single-label", {cell.strip('"') for cell in cells})


@pytest.mark.parametrize(
    ("header", "cells", "task", "expected"),
    [
        ("label", ["miner", "rust", "miner rust"], "multi-label", [[1, 0], [0, 1], [1, 1]]),
        ("label", ["16 0", "7", "0"], "multi-label", [[1, 0, 1], [0, 1, 0], [1, 0, 0]]),
        ("label", ["a;b", "c"], "multi-label", [[1, 1, 0], [0, 0, 1]]),
        ("label", ["0", "0.3333333333333333", "1"] * 2, "regression", [[0], [1 / 3], [1]] * 2),
        ("age", [str(20 + n % 12) for n in range(24)], "regression", [[20 + n % 12] for n in range(24)]),
        ("label", [str(n * n) for n in range(12)], "regression", [[n * n] for n in range(12)]),
    ],
)
def test_doubtful_labels_are_refused_until_the_task_is_given(header, cells, task, expected, read_cells):
    with pytest.raises(InputError, match=f"line .* add --task {task} .* --task single-label"):
        read_cells(header, cells)
    assert read_cells(header, cells, task=task).training.labels.tolist() == expected
    assert set(read_cells(header, cells, task="single-label").class_names) == set(cells)


@settings(max_examples=10)
@given(
    st.lists(st.floats(-1e6, 1e6).filter(lambda x: x % 1), min_size=12, max_size=12, unique=True), st.sampled_from(".,")
)
def test_many_fractions_are_regression_and_keep_every_digit(read_cells, values, mark):
    data = read_cells("mass", [repr(value).replace(".", mark) for value in values], ";")
    assert (data.task, data.class_names, data.training.labels[:, 0].tolist()) == ("regression", ("mass",), values)


@pytest.mark.parametrize(
    "cells",
    [["1,234.5", "-2"], ["1.234,5", "\N{MINUS SIGN}2"], ["1\N{NO-BREAK SPACE}234,50", "-2,0"], ["1.2345E3", "-2."]],
)
def test_numbers_in_any_locale(cells, read_cells):
    assert read_cells("mass", cells, ";", task="regression").training.labels.tolist() == [[1234.5], [-2]]


def test_named_columns_keep_their_order(read_cells):
    data = read_cells("a,b,c", ["1,0,7", "1,1,8"], label_columns=("c", "a"), task="regression")
    assert (data.class_names, data.training.labels.tolist()) == (("c", "a"), [[7, 1], [8, 1]])
    assert read_cells("a,b,c", ["1,0,7", "1,1,8"], label_columns=("b", "a")).class_names == ("b", "a")


def test_one_flag_in_each_row_is_single_label_unless_any_set_has_more(read_cells):
    rows = ["0,1,train", "1,0,train"]
    data = read_cells("dog,cat,split", rows)
    assert (data.task, data.class_names, data.training.labels.tolist()) == ("single-label", ("cat", "dog"), [0, 1])
    assert read_cells("dog,cat,split", rows, task="multi-label").training.labels.tolist() == [[1, 0], [0, 1]]
    assert read_cells("dog,cat,split", [*rows, "1,1,val"]).task == "multi-label"


def test_a_row_for_each_label_is_merged_on_request(tmp_path):
    for number in range(3):
        put(tmp_path / f"{number}.png", picture(number))
    put(tmp_path / "labels.csv", "path,label,group\n0.png,a,x\n1.png,b,y\n0.png,b,x\n2.png,a,z\n1.png,c,y\n")
    with pytest.raises(InputError, match=r"line 4: .* listed again with another label.* --task multi-label"):
        read(tmp_path)
    data = read(tmp_path, task="multi-label")
    assert data.training.labels.tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 0]]
    assert [data.group_names[group] for group in data.training.groups] == ["x", "y", "z"]


def test_a_row_that_starts_with_a_hash_sign_is_not_taken_for_a_comment(tmp_path):
    for name in "xy":
        put(tmp_path / f"{name}.png", picture(ord(name)))
    put(tmp_path / "labels.csv", "label,id\n# by colour, roughly\n#f00,x\n#end,\nblue,y\n")
    assert read(tmp_path).class_names == ("#f00", "blue")


def test_class_folders_give_numbers_or_several_labels(tmp_path):
    for path, seed in {
        "ages/5/0": 0,
        "ages/12.5/1": 1,
        "tags/a/0": 0,
        "tags/b/0": 0,
        "tags/b/1": 1,
        "tags/a c/2": 2,
    }.items():
        put(tmp_path / f"{path}.png", picture(seed))
    assert read(tmp_path / "ages", task="regression").training.labels.tolist() == [[12.5], [5]]
    data = read(tmp_path / "tags", task="multi-label")
    assert [data.label_text(row) for row in data.training.labels] == ["a;b", "a;c", "b"]


def test_a_models_columns_apply_only_where_a_list_has_them(read_cells):
    model = vars(Reading().for_model(Reading("multi-label", ("kind",)), ("sea lion", "sea", "lion")))
    with pytest.raises(InputError, match="no column 'sea lion', which the model predicts"):
        read_cells("lion,sea", ["1,0"], **model)
    with pytest.raises(InputError, match="no column 'age', which the model predicts"):
        read_cells("label", ["3"], **vars(Reading().for_model(Reading("regression"), ("age",))))
    assert read_cells("kind,label", ["sea,x"], **model).class_names == ("sea",)
    assert read_cells("label", ["sea lion", "sea"], **model).class_names == ("sea", "sea lion")
    assert read_cells("lion,sea,sea lion,age", ["1,0,0,3"], **model).training.labels.tolist() == [[1, 0, 0]]


@pytest.mark.parametrize(
    ("header", "cells", "options", "message"),
    [
        ("a;b", ["1;0", "0;"], {}, "line 3: b is empty; use 0 or 1"),
        ("a;b", ["1;0", "0;2"], {"label_columns": ("a", "b")}, "line 3: b is '2'; .* --task regression"),
        ("a;b", ["1;-1", "0;0"], {"label_columns": ("a", "b")}, "line 2: b is '-1'"),
        ("a;b", ["1;-1", "0;1"], {"label_columns": ("a", "b")}, "line 2: b is '-1'"),
        *(("label", ["cat", "dog", x], {}, "line 4: the label .* stands for a missing value") for x in ("?", "-1")),
        *(
            ("label", [x.format(n) for n in range(12)], {}, "once its unit is removed")
            for x in ("{}.5 kg", "{}%", "${}")
        ),
        ("a;b", ["1;0", "1;1"], {"task": "single-label"}, "line 3 has 2 labels"),
        ("a;b;c", ["1;0;3", "1;1;4"], {}, "as in --label-column a,b$"),
        ("label", ["a|b", "a|B", "b"], {"task": "multi-label"}, "line 3: 'B' and 'b' may be one class"),
        ("label", ["a|b", "NA"], {"task": "multi-label"}, "line 3: the label NA stands for a missing value"),
        ("label;split", ["a|b;train", "a|c;val"], {"task": "multi-label"}, "line 3: 'c' is not a class"),
        *(("mass", ["1.5", x], {"task": "regression"}, "line 3: mass is") for x in ("", "nan", "inf", "3 kg", "1e99")),
        ("mass", ["1.5", "2,5"], {"task": "regression"}, "line 3: mass is 2,5, but other rows"),
        ("mass", ["980", "1,234"], {"task": "regression"}, "line 3: .* ambiguous; write 1234 or 1.2340"),
        ("mass", ["980", "1.234"], {"task": "regression"}, "line 3: .* ambiguous"),
        ("text", [f"caption{n}" for n in range(12)], {}, "does not look like a class"),
    ],
)
def test_a_bad_label_is_refused_by_its_line(header, cells, options, message, read_cells):
    with pytest.raises(InputError, match=message):
        read_cells(header, cells, ";", **options)
