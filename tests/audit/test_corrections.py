import csv
from pathlib import Path

import numpy as np
import pytest

from tests.audit.pictures import write_pictures
from treadle.errors import InputError
from treadle.vision.data.splits.manifest import Manifest, write_split_csv
from treadle.vision.job import find_data, make_job

HEADER = "path,problem,label,suggestion,action\n"


def job_for(root, text, **flags):
    Path("fixes.csv").write_text(text, encoding="utf-8")
    return make_job({"dataset-path": root, "corrections": "fixes.csv"} | flags, lambda: "32.32")


def changes(job):
    """Return what split.csv shows of each image that is dropped or has a new label."""
    write_split_csv(Path("split.csv"), job.split, None)
    with Path("split.csv").open(encoding="utf-8") as file:
        rows = [x for x in csv.DictReader(file) if x["label"] != x["original_label"] or "dropped" in x["split"]]
    return {row["path"]: "dropped" if "dropped" in row["split"] else row["label"] for row in rows}


@pytest.fixture
def sets(tmp_path):
    write_pictures(tmp_path / "sets/train", 4)
    return write_pictures(tmp_path / "sets/val", 3, seed=1).parent


def test_each_action_does_its_own_and_suggestions_never_change_a_scored_label(sets):
    rows = [
        f"{part}/red/00{i}.png,label,red,blue,{action}"
        for part in ("train", "val")
        for i, action in enumerate(["auto", "Relabel", "drop"])
    ]
    job = job_for(
        sets,
        HEADER + "\n".join([*rows, "train/blue/000.png,label,blue,red,keep", "train/blue/001.png,label,blue,red,"]),
    )
    expected = {"train/red/000.png": "blue", "train/red/001.png": "blue", "train/red/002.png": "dropped"}
    assert changes(job) == expected | {"val/red/001.png": "blue", "val/red/002.png": "dropped"}
    assert np.bincount(job.data.training.labels).tolist() == [6, 4, 1]
    assert np.bincount(job.data.training.for_scoring().labels).tolist() == [5, 4, 2]
    assert np.bincount(job.data.validation.labels).tolist() == [4, 3, 1]
    assert "1 labels changed by auto, 2 by relabel, and 2 images dropped; 2 of these" in job.data.notes[0]

    Manifest.from_split(job.split, job.inherited, job.recipe.to_options()).write(Path("manifest"))
    Path("fixes.csv").unlink()
    manifest = Manifest.read(Path("manifest"))
    assert make_job(job.recipe.to_options(), str, past=manifest).data.fingerprint() == job.data.fingerprint()
    scored = manifest.corrected(find_data(job.recipe)).validation
    assert (scored.labels.tolist(), [*scored.names()]) == (
        job.data.validation.labels.tolist(),
        [*job.data.validation.names()],
    )


def test_images_that_the_run_holds_out_keep_their_labels_and_dropped_ones_stay_out(photos):
    rows = [f"red/{i:03}.png,label,red,blue,auto\ngreen/{i:03}.png,outlier,green,,drop" for i in range(8)]
    data = job_for(photos, HEADER + "\n".join(rows), **{"validation-split": 0.5}).data
    assert [Path(x).parent.name for x in data.validation.names()] == [
        data.class_names[x] for x in data.validation.labels
    ]
    assert any("red/00" in name for name in data.validation.names())
    assert (data.training.labels != data.training.for_scoring().labels).any()
    assert len(data.training) + len(data.validation) == 28


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy audit\r\n\r\nPath;Problem;Label;Suggestion;Action\r\n007\\000.png;label;7;'=a; RELABEL \r\n;;;;\r\n",
        "action\tsuggestion\tpath\nrelabel\t=A\t./007/000.png\n",
        "File name,Class,Checked by\n007/000.png,=a,me\n",
        "path,label\nodd/007/000.png,=a\n",
        HEADER + "007/000.png,label,007,-b,auto\n007/000.png,conflict,007,=a,relabel\n007/000.png,leak,007,,keep\n",
    ],
)
def test_the_file_survives_spreadsheets_and_other_spellings(tmp_path, text):
    root = write_pictures(tmp_path / "odd", 3, ("007", "=a", "-b"))
    assert changes(job_for(root, text)) == {"007/000.png": "'=a"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("red/999.png,label,red,blue,auto", "line 2: 'red/999.png' is not an image"),
        ("red/000.png,label,red,bleu,relabel", "line 2: 'bleu' is not a class .* did you mean blue"),
        ("red/000.png,label,red,blue,yes", "line 2: the action is 'yes'"),
        ("red/000.png,outlier,red,,relabel", "line 2: the new label is empty"),
        ("red/000.png,outlier,red,blue,keep", "line 2: the row has the new label 'blue', but says keep"),
        ("red/000.png,label,green,blue,auto", "line 2: the label is 'green', but the dataset has 'red'"),
        ("red/000.png,label,red,blue,relabel\nred/000.png,label,red,green,relabel", "line 3: .*line 2 gives"),
        ("\n".join(f"red/{i:03}.png,blank,red,,drop" for i in range(12)), "no training image of 'red'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_row_is_named(photos, rows, message):
    with pytest.raises(InputError, match=message):
        job_for(photos, HEADER + rows)


@pytest.mark.parametrize(
    ("task", "cells", "row", "expected"),
    [
        ("multi-label", ["1,0", "0,1", "1,1"], "a,b;a", "a;b"),
        ("multi-label", ["1,0", "0,1", "1,1"], "a,", ""),
        ("regression", ["-1.23456,2", "3,4", "5,7"], '"\'-1,23;2","0,5;-3"', "0.5;-3"),
    ],
)
def test_labels_and_numbers_are_corrected(photos, task, cells, row, expected):
    (photos / "list.csv").write_text("path,a,b\n" + "".join(f"red/{i:03}.png,{cells[i % 3]}\n" for i in range(12)))
    job = job_for(
        photos / "list.csv", f"{HEADER}red/000.png,label,{row},relabel\n", task=task, **{"label-column": "a,b"}
    )
    assert changes(job) == {"red/000.png": expected}


@pytest.mark.parametrize(
    ("cells", "expected"), [(["1.250", "2,5"], ["1250", "2.5"]), (["-3,125", "2,5"], ["-3.125", "2.5"])]
)
def test_the_whole_column_decides_the_decimal_mark(photos, cells, expected):
    (photos / "list.csv").write_text("path,a\n" + "".join(f"red/{i:03}.png,{i}\n" for i in range(12)))
    text = "path;label\n" + "".join(f"red/{i:03}.png;{cell}\n" for i, cell in enumerate(cells))
    assert [*changes(job_for(photos / "list.csv", text, task="regression")).values()] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label,probability,p(blue)\nred/000.png,blue,0.9,0.9", "has a model's predictions"),
        ("path,labels,p(blue)\nred/000.png,blue,0.9", "has a model's predictions"),
        ("path,label,New label\nred/000.png,red,blue", "has the columns label and New label"),
    ],
)
def test_a_list_whose_labels_are_not_the_users_new_ones_is_refused(photos, text, message):
    with pytest.raises(InputError, match=message):
        job_for(photos, text)


def test_the_edited_table_of_evaluate_is_taken(photos):
    text = "path,label,prediction,probability,loss\nred/000.png,blue,green,0.9,3\nred/001.png,red,green,0.9,3"
    assert changes(job_for(photos, text)) == {"red/000.png": "blue"}


def test_dropping_the_second_listing_of_a_file_keeps_the_first(photos):
    listed = [f"{name}/00{i}.png,{name},{'train' if i < 3 else 'val'}" for name in ("red", "blue") for i in range(4)]
    twice = ["red/000.png,red,val", "blue/000.png,blue,train"]
    (photos / "list.csv").write_text("\n".join(["path,label,split", *listed, *twice]))
    rows = "red/000.png,leak,drop,red/000.png\nblue/000.png,duplicate,drop,blue/000.png"
    data = job_for(photos / "list.csv", f"path,problem,action,other\n{rows}").data
    assert sorted([*data.paths("train"), *data.paths("validation")]) == sorted(x.split(",")[0] for x in listed)


def test_a_file_that_is_gone_matters_only_if_its_row_would_change_the_run(photos):
    assert not changes(job_for(photos, HEADER + "red/a.png,unreadable,red,,drop\nred/b.png,duplicate,red,,keep"))
    with pytest.raises(InputError, match="is not an image"):
        job_for(photos, HEADER + "red/b.png,duplicate,red,,drop")


def test_a_file_without_rows_changes_nothing_and_one_among_the_images_is_no_list_of_labels(photos):
    (photos / "audit.csv").write_text(HEADER + "".join(f"red/{i:03}.png,label,red,blue,auto\n" for i in range(12)))
    job = job_for(photos, HEADER)
    assert (changes(job), len(job.data.training)) == ({}, 36)
