"""No group is on two sides of a split or a fold, and the sides are still stratified."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.layouts import picture, put, read
from treadle.errors import InputError
from treadle.vision.data.dataset import NO_GROUP, Dataset, ImageSet
from treadle.vision.data.splits import grouped
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.manifest import DatasetChanged, Manifest, write_split_csv
from treadle.vision.data.splits.sampling import NO_FOLD, assign_folds, strata
from treadle.vision.data.splits.split import TRAIN, VALIDATION, Split
from treadle.vision.job import make_job

NONE = np.empty(0, np.uint64)
ROWS = st.lists(st.tuples(st.integers(100, 160), st.integers(0, 3), st.integers(NO_GROUP, 15)), min_size=1, max_size=50)
ENCODINGS = {
    "single-label": lambda labels: labels,
    "multi-label": lambda labels: np.stack([labels % 2, labels // 2], 1).astype(np.uint8),
    "regression": lambda labels: labels[:, None] * 1.5,
}


def images(rows, task="single-label"):
    """Each row is an image's (digest, label, group)."""
    digests, labels, groups = np.array(rows).T
    return ImageSet(np.arange(len(rows)), ENCODINGS[task](labels), None, digests.astype(np.uint64), groups)


def hold_out(training, share=0.2, seed=0, seen=NONE, kept=NONE):
    return Split.from_dataset(Dataset("", tuple("abcd"), training, None)).hold_out(share, seed, seen, kept)


@given(ROWS, st.sampled_from(list(ENCODINGS)), st.floats(0.05, 0.9), st.integers(0, 9), st.booleans(), st.randoms())
def test_groups_and_copies_stay_together_in_any_order(rows, task, share, seed, ranked, random):
    def sides(rows):
        own = images(rows, task)
        folds = grouped.Units(own).folds(3, seed, (own.digests % 2).astype(int) * ranked)
        return list(zip(hold_out(own, share, seed).uses["train"].tolist(), folds.tolist(), strict=True))

    found = dict(zip(rows, sides(rows), strict=True))
    for (digest, _, group), side in found.items():
        assert {other for row, other in found.items() if row[0] == digest or row[2] == group != NO_GROUP} == {side}
    trained = [row for row in rows if found[row][0] == TRAIN]
    assert trained
    assert task != "single-label" or {row[1] for row in trained} == {row[1] for row in rows}
    shuffled = random.sample(rows, len(rows))
    assert dict(zip(shuffled, sides(shuffled), strict=True)) == found


@pytest.mark.parametrize("task", ENCODINGS)
def test_groups_of_unequal_size_give_even_stratified_sides(task):
    generator = np.random.default_rng(0)
    groups = np.repeat(np.arange(200), generator.integers(1, 20, 200))
    labels = generator.choice(4, 200, p=[0.55, 0.25, 0.1, 0.1])[groups]
    own = images(list(zip(range(1000, 1000 + len(groups)), labels, groups, strict=True)), task)
    folds = grouped.Units(own).folds(5, 0, np.zeros(len(own), int))
    for side in (hold_out(own).uses["train"] == VALIDATION, *(folds == fold for fold in range(5))):
        np.testing.assert_allclose(np.bincount(labels[side]) / np.bincount(labels), 0.2, atol=0.02)


def test_folds_without_groups_share_out_rare_labels_and_large_values():
    generator = np.random.default_rng(0)
    digests = generator.integers(2**63, size=500).astype(np.uint64)
    flags, values = (generator.random((500, 3)) < [0.5, 0.3, 0.02]).astype(np.uint8), generator.lognormal(size=(500, 1))
    for labels, rare in ((flags, flags[:, 2] == 1), (values, values[:, 0] > np.quantile(values, 0.9))):
        assert np.ptp(np.bincount(assign_folds(strata(labels), digests, 5, 0)[rare], minlength=5)) <= 1


def test_new_images_follow_their_group_in_an_inherited_split():
    own = images([(100 + n, n % 2, n // 4) for n in range(40)])
    split = hold_out(own, 0.9, seen=np.array([100, 104], np.uint64), kept=np.array([108], np.uint64))
    assert split.uses["train"][:12].tolist() == [TRAIN] * 8 + [VALIDATION] * 4
    assert (grouped.Units(own).folds(5, 0, (own.groups < 8).astype(int)) == 0).tolist() == (own.groups >= 8).tolist()


def test_a_class_that_has_one_group_is_in_no_fold():
    folds = grouped.Units(images([(100, 0, 0), (101, 0, 0), (102, 1, 1), (103, 1, 2)])).folds(2, 0, np.zeros(4, int))
    assert (folds[:2].tolist(), sorted(folds[2:])) == ([NO_FOLD] * 2, [0, 1])


def job_for(data, **options):
    return make_job({"dataset-path": "data", "model-name": "toy_model", **options}, lambda: "32.32", data=data)


def test_given_sets_lose_the_images_whose_group_is_in_an_earlier_set(read_cells, tmp_path):
    rows = ["a,p1,train", "b,p2,train", "a,P1,val", "b,p3,val", "a,,val", "a,p2,test", "b,p3,test", "a,=p4,test"]
    job = job_for(read_cells("label,group,split", rows))
    write_split_csv(tmp_path / "split.csv", job.split, None)
    with (tmp_path / "split.csv").open() as file:
        found = [(row["split"], row["group"]) for row in csv.DictReader(file)]
    assert found[2:] == [
        *(("same group as a training image", "p1"), ("validation", "p3"), ("validation", "")),
        *(("same group as a training image", "p2"), ("same group as a validation image", "p3"), ("test", "'=p4")),
    ]
    assert len(job_for(read_cells("label,group,split", rows, group_column="none")).data.validation) == 3


def test_a_column_of_0_and_1_named_group_is_an_attribute(read_cells):
    data = read_cells("face,group", ["1,0", "1,1", "0,0"])
    assert (data.class_names, data.training.groups) == (("face", "group"), None)


def test_a_column_named_group_that_names_sets_gives_the_sets(read_cells):
    data = read_cells("label,group", ["a,train", "b,train", "a,test"])
    assert (len(data.training), len(data.test), data.training.groups) == (2, 1, None)


def test_new_images_of_the_starting_weights_groups_are_never_held_out(read_cells):
    def lineage(field, count):
        earlier = read_cells("label,group", [f"{n % 2},P{n}" for n in range(count)])
        other_images = replace(earlier.training, known_digests=earlier.training.digests + 1)
        found = Lineage().extended(**{field: other_images.digests}).with_groups(replace(earlier, training=other_images))
        return Lineage.from_dict(found.to_dict(), None)

    def held_out(rows, past, **options):
        data = read_cells("label,group,split", rows)
        job = make_job(
            {"dataset-path": "data", "model-name": "toy_model", **options}, lambda: "32.32", data=data, past=past
        )
        assert "such as 'p0', are named like ones that the model trained on" in " ".join(job.data.notes)
        images = job.data.validation or job.data.training.select(job.folds == 0)
        return {data.group_names[group] for group in images.groups}

    rows = [f"{n % 2},p{n}," for n in range(10)]
    assert held_out(rows, lineage("head", 8), **{"validation-split": 0.9}) == {"p8", "p9"}
    assert held_out(rows, lineage("backbone", 8), **{"linear-probe": True}) == {"p8", "p9"}
    assert held_out([*rows[:6], *(row + "val" for row in rows[6:])], lineage("backbone", 8)) == {"p8", "p9"}


def test_few_groups_give_fewer_folds_or_a_refusal(read_cells):
    data = read_cells("label,plant", [f"{n % 2},{n // 4}" for n in range(12)], group_column="plant")
    job = job_for(data, **{"linear-probe": True})
    assert (job.recipe.folds, np.bincount(job.folds).tolist()) == (3, [4, 4, 4])
    with pytest.raises(InputError, match="use --folds 3"):
        job_for(data, **{"linear-probe": True, "folds": 4})
    for options in ({}, {"linear-probe": True}):
        with pytest.raises(InputError, match=r"too few of the 2 groups .* --group-column none"):
            job_for(read_cells("label,group", ["a,1", "a,1", "b,2", "b,2"]), **options)


def test_a_pattern_a_list_beside_folders_and_roboflows_names_give_groups(tmp_path):
    paths = [
        f"{label}/{source}_jpg.rf.{copy * 32}.png" for label in "ab" for source in ("x", f"{label}y") for copy in "01"
    ]
    for number, path in enumerate(paths):
        put(tmp_path / path, picture(number))

    def group_names(**options):
        data = read(tmp_path, **options)
        return [data.group_names[group] for group in data.training.groups[::2]]

    assert group_names() == ["ay_jpg (a)", "x_jpg (a)", "by_jpg (b)", "x_jpg (b)"]
    assert group_names(group_pattern=r"^(.+?)_") == ["ay", "x", "by", "x"]
    assert group_names(group_pattern=r"(.)/(.)") == ["a/a", "a/x", "b/b", "b/x"]
    with pytest.raises(InputError, match="finds no group in 'x_jpg"):
        read(tmp_path, group_pattern=".y_")
    put(tmp_path / "metadata.csv", "file_name,group,site\n" + "".join(f"{path},{path[2]},s\n" for path in paths))
    assert (group_names(), group_names(group_column="site")) == (["a", "x", "b", "x"], ["s"] * 4)


@pytest.mark.parametrize("task", ENCODINGS)
def test_a_resume_keeps_its_groups_through_renaming_and_refuses_other_ones(task, tmp_path):
    rows = [(100 + n, n % 4, n // 3) for n in range(30)]
    data = Dataset("", tuple("abcd"), images(rows, task), None, task=task)
    split = Split.from_dataset(data).hold_out(0.3, 0, NONE, NONE)
    Manifest.from_split(split, Lineage(), {}).write(tmp_path / "manifest")
    restore = Manifest.read(tmp_path / "manifest").restore_split
    renamed = images([(digest, label, 50 - group) for digest, label, group in rows[::-1]], task)
    assert restore(replace(data, training=renamed)).data.fingerprint() == split.data.fingerprint()
    for changed in (images([(100, 0, 1), *rows[1:]], task), replace(data.training, groups=None)):
        with pytest.raises(DatasetChanged, match="groups"):
            restore(replace(data, training=changed))
