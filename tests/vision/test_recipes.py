import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets import write_folders
from treadle.errors import InputError
from treadle.vision import config
from treadle.vision.job import prepare
from treadle.vision.optimizer import SGDW
from treadle.vision.recipe import OPTIONS, Recipe
from treadle.vision.schedule import learning_rate
from treadle.vision.throughput import Throughput

CLEAN = "num-epochs: 3\nlearning-rate: 0.0001\nprecision: '32.32'\ncompile: 'off'\noptimizer-params: {momentum: 0.5}\n"


def job(**options):
    named = {name.replace("_", "-"): value for name, value in options.items()}
    return prepare(named if "dataset-path" in named else {"synthetic-data": "host"} | named, lambda: "32.32")


def read(tmp_path, content):
    (tmp_path / "recipe.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return Recipe.from_options(config.read(tmp_path / "recipe.yaml"))


@pytest.mark.parametrize(
    "content",
    [
        "epochs: 3\nlr: 1e-4\nprecision: 32.32\ncompile: off\noptimizer_params:\n  momentum: .5\n",
        "# Mine\n---\n\nNum_Epochs: '3'\n--lr: 1E-4\nPrecision: 32.32\ncompile: OFF\noptimizer-params: {Momentum: 0.5}",
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_a_recipe_as_people_type_it_equals_the_clean_one(content, tmp_path):
    assert read(tmp_path, content) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("num-epoch: 3", "no option 'num-epoch'; did you mean num-epochs"),
        ("lr: 0,1", "learning-rate='0,1' is not valid"),
        ("lr: .nan", "learning-rate=nan is not valid"),
        ("epochs: yes", "num-epochs=True is not valid"),
        ("precision: 32.16", "precision=32.16 is not valid; use auto, 32.32, bf16.32, 16.32, 16.16 or 64.64"),
        ("optimizer-params: {momentun: 1}", "'momentun' is unknown; use momentum"),
        ("epochs: 3\n\tlr: 1", "not valid YAML: line 2"),
        ("epochs:\N{NO-BREAK SPACE}3\nlr: 1", "no-break spaces"),
        ("# nothing", "has no options"),
        ("epochs = 3", "one set of `option: value` lines"),
        (b"dataset-path: caf\xe9", "save the file as UTF-8"),
        pytest.param("#" * 300_000, "larger than the 256 KiB", id="large"),
        pytest.param("seed: " + "[" * 5000, "not valid YAML", id="deep"),
    ],
)
def test_a_bad_recipe_is_refused_with_the_cause(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.sampled_from(["1/0", "1/3", "{"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "momentum", 1]), inner),
    max_leaves=3,
)


@given(value=values)
def test_any_value_is_refused_or_survives_being_saved(value, tmp_path):
    for name in OPTIONS.keys() - {"run-dir"}:
        try:
            recipe = Recipe.from_options({name: value})
        except InputError:
            continue
        assert read(tmp_path, recipe.to_yaml()).to_options() == recipe.to_options()


def test_a_stronger_source_sets_aside_the_other_way_of_saying_a_thing():
    weaker = {"global-batch-size": 64, "learning-rate": 1, "seed": 1}
    stronger = {"gradient-accumulation-count": 2, "lr-schedule-params": "{initial_learning_rate: 1}"}
    assert config.stack(weaker, stronger) == {"seed": 1} | stronger


@pytest.mark.parametrize(
    ("dataset", "name"), [("mnist", "small_grey"), ("cifar100", "small_colour"), ("imagenet", "photos")]
)
def test_the_built_in_recipe_suits_the_images(dataset, name):
    assert job(dataset=dataset).built_in == name


def test_a_global_batch_rounds_to_whole_micro_steps():
    plan = job(micro_batch_size=3, num_replicas=2, global_batch_size=10).plan
    assert (plan.accumulation, plan.global_batch) == (2, 12)
    assert job(global_batch_size=32, num_replicas=2).plan.global_batch == 32


def test_only_a_built_in_batch_size_shrinks_to_fit_the_data(tmp_path):
    write_folders(tmp_path, {"a": 10, "b": 10})
    assert job(dataset_path=tmp_path, num_replicas=2).plan.micro_batch == 9
    with pytest.raises(InputError, match="takes 64 images, but there are 18"):
        job(dataset_path=tmp_path, micro_batch_size=64)


@pytest.mark.parametrize(("per_epoch", "period"), [(1, 36), (6, 6), (7, 6), (1000, 1), ("1/3", 108), (0, 216)])
def test_periods_snap_to_an_even_spacing(per_epoch, period):
    spaced = job(weight_updates_per_epoch=36, num_epochs=6, logs_per_epoch=per_epoch)
    assert spaced.log_period == period
    assert period % spaced.execution_length(32) == 36 % spaced.execution_length(32) == 0


def cosine(share):
    return (1 + math.cos(math.pi * share)) / 2


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("shift", {0: 0.1, 4: 0.5, 9: 1, 18: cosine(9 / 27), 36: 0, 44: 0}),
        ("mask", {0: 0.1, 4: 0.5 * cosine(4 / 27), 9: cosine(9 / 27), 27: 0}),
    ],
)
def test_warm_up_and_cosine_decay(mode, expected):
    scheduled = job(
        micro_batch_size=4,
        num_replicas=2,
        weight_updates_per_epoch=9,
        num_epochs=5,
        lr_schedule_params={"initial_learning_rate": 1 / 8, "epochs_to_total_decay": 3},
        lr_warmup_params={"warmup_mode": mode, "warmup_epochs": 1},
    )
    assert {update: learning_rate(scheduled, update) for update in expected} == pytest.approx(expected)


def test_an_absolute_rate_ignores_the_batch_and_the_default_decay_spans_the_run():
    scheduled = job(learning_rate=2, num_replicas=4, weight_updates_per_epoch=50)
    assert [learning_rate(scheduled, update) for update in (0, 10, 30, 50)] == pytest.approx([2 / 11, 2, 1, 0])
    assert learning_rate(job(learning_rate=2, lr_schedule="const", lr_warmup_params=None), 300) == 2


def test_sgdw_follows_its_formula():
    weight, expected, velocity = torch.ones(3, dtype=torch.float64), np.ones(3), 0
    optimizer = SGDW([weight], lr=1, momentum=0.9, decay=0.2, l2=0.05)
    for rate in (0.1, 0.3, 0.02):
        optimizer.param_groups[0]["lr"], weight.grad = rate, torch.randn(3, dtype=torch.float64)
        velocity = 0.9 * velocity - rate * (weight.grad.numpy() + 0.05 * expected)
        expected = expected - rate * 0.2 * expected + velocity
        optimizer.step()
    np.testing.assert_allclose(weight, expected, rtol=1e-12)


def test_the_rate_leaves_out_the_first_epoch_and_validation():
    now = [0]
    throughput, rates = Throughput(lambda: now[0]), []
    for seconds, ends_epoch in [(100, False), (20, True), (4, False), (1, True), (5, False)]:
        now[0] += seconds
        throughput.add(100, ends_epoch=ends_epoch)
        rates.append(throughput.images_per_second)
        with throughput.paused():
            now[0] += 1000
    assert rates == [1, 5, 25, 40, 30]
