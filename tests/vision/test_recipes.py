from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets import write_folders
from treadle.engine.fitting.throughput import Throughput
from treadle.errors import InputError
from treadle.vision.job import dry_run_recipe, make_job
from treadle.vision.options import config
from treadle.vision.options.batch_plan import make_plan
from treadle.vision.options.checks import ignored_options
from treadle.vision.options.recipe import OPTIONS, Recipe

CLEAN = "num-epochs: 3\nlearning-rate: 0.0001\nprecision: '32.32'\ncompile: 'off'\noptimizer-params: {momentum: 0.5}\n"


def job(**options):
    named = {name.replace("_", "-"): value for name, value in options.items()}
    return make_job(named if "dataset-path" in named else {"synthetic-data": "host"} | named, lambda: "32.32")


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
def test_aliases_letter_case_and_file_encoding_do_not_change_a_recipe(content, tmp_path):
    assert read(tmp_path, content) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("num-epoch: 3", "no option 'num-epoch'; did you mean num-epochs"),
        ("lr: 0,1", "learning-rate='0,1' is not valid"),
        ("lr: .nan", "learning-rate=nan is not valid"),
        ("epochs: 1:30", "num-epochs='1:30' is not valid"),
        ("run-dir: 2024.10", "put it in quotes"),
        ("epochs: yes", "num-epochs=True is not valid"),
        ("precision: 32.16", "precision=32.16 is not valid; use auto, 32.32, bf16.32, 16.32, 16.16 or 64.64"),
        ("optimizer-params: {momentun: 1}", "'momentun' is unknown; use momentum"),
        ("norm-layer: {name: group_norm}", "takes one of num_groups and channels_per_group"),
        ("epochs: 3\n\tlr: 1", "not valid YAML: line 2"),
        ("epochs:\N{NO-BREAK SPACE}3\nlr: 1", "no-break spaces"),
        ("format-version: 3\nspeed: 9", "has format version 3, and this treadle reads 2; upgrade"),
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


@pytest.mark.parametrize("name", ["007", "2024-01-05", "2024_01"])
def test_a_value_that_yaml_would_rewrite_is_read_as_typed(name, tmp_path):
    recipe = read(tmp_path, f"seed: 010\nepochs: 1_000\nrun-dir: {name}")
    assert (recipe.seed, recipe.num_epochs, recipe.run_dir.name) == (10, 1000, name)


def test_options_without_effect_are_reported():
    both = job(learning_rate=1, lr_schedule_params={"initial_learning_rate": 2}, crop_cover=0.1, validation_split=0.2)
    assert ignored_options(both.recipe) == ["lr-schedule-params.initial_learning_rate", "crop-cover"]
    assert "validation-split is not used" in both.data.notes[0]
    assert not ignored_options(dry_run_recipe({"learning-rate": 1}, lambda: "32.32", "imagenet_sgd")[1])


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.sampled_from(["1/0", "1/3", "{", "1e3"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "momentum", 1]), inner),
    max_leaves=3,
)


@given(value=values)
def test_any_value_is_refused_or_round_trips_through_yaml(value, tmp_path):
    accepted = {}
    for name in OPTIONS:
        with suppress(InputError):
            Recipe.from_options({name: value})
            accepted[name] = value
    recipe = Recipe.from_options(accepted)
    assert read(tmp_path, recipe.to_yaml()).to_options() == recipe.to_options()


def test_a_later_source_discards_the_alternative_option_of_an_earlier_one():
    earlier = {"global-batch-size": 64, "learning-rate": 1, "seed": 1}
    later = {"gradient-accumulation-count": 2, "lr-schedule-params": "{initial_learning_rate: 1}"}
    assert config.merge(earlier, later) == {"seed": 1} | later


@pytest.mark.parametrize(
    ("dataset", "name"), [("mnist", "small_grey"), ("cifar100", "small_colour"), ("imagenet", "photos")]
)
def test_the_built_in_recipe_is_chosen_by_image_size_and_channels(dataset, name):
    assert job(dataset=dataset).recipe_name == name


def test_a_global_batch_rounds_to_whole_micro_steps():
    plan = job(micro_batch_size=3, num_replicas=2, global_batch_size=10).plan
    assert (plan.accumulation, plan.global_batch) == (2, 12)
    assert job(global_batch_size=32, num_replicas=2).plan.global_batch == 32


def test_only_a_built_in_batch_size_shrinks_to_fit_the_data(tmp_path):
    write_folders(tmp_path, {"train/a": 9, "train/b": 9, "val/a": 1})
    assert job(dataset_path=tmp_path, num_replicas=2).plan.micro_batch == 9
    with pytest.raises(InputError, match="takes 64 images, but there are 18"):
        job(dataset_path=tmp_path, micro_batch_size=64)


def test_fine_tuning_a_few_images_takes_several_passes_an_epoch_unless_its_length_is_given(tmp_path):
    write_folders(tmp_path, {"a": 10, "b": 10})
    tuning = {"dataset_path": tmp_path, "weights": "timm/resnet18.a1_in1k"}
    assert job(**tuning).updates_per_epoch == 6
    assert job(**tuning, num_epochs=3).updates_per_epoch == job(dataset_path=tmp_path).updates_per_epoch == 1
    assert job(**tuning, freeze_backbone=True).recipe.head_lr_factor == 10 * job(**tuning).recipe.head_lr_factor


@pytest.mark.parametrize(("per_epoch", "period"), [(1, 36), (6, 6), (7, 6), (1000, 1), ("1/3", 108), (0, 216)])
def test_the_log_period_is_rounded_so_that_logs_are_evenly_spaced(per_epoch, period):
    prepared = job(weight_updates_per_epoch=36, num_epochs=6, logs_per_epoch=per_epoch)
    assert prepared.log_period == period
    assert period % prepared.execution_length(32) == 36 % prepared.execution_length(32) == 0


@pytest.mark.parametrize(
    ("per_epoch", "first", "epochs"), [("1/3", 2, [2, 5]), (1, 3.5, [3.5, 4.5, 5]), (1, 0, [1, 2, 3, 4, 5]), (0, 1, [])]
)
def test_checkpoints_start_at_first_ckpt_epoch(per_epoch, first, epochs):
    prepared = job(weight_updates_per_epoch=4, num_epochs=5, ckpts_per_epoch=per_epoch, first_ckpt_epoch=first)
    due = [update for update in range(1, 21) if prepared.checkpoint_due(update)]
    assert due == [4 * epoch for epoch in epochs]
    assert not any(update % prepared.execution_length(32) for update in due)


NAMED = """
base: &base
  model: resnet50
  dataset: imagenet
  precision: 16.16
  loss-scaling: 128
  optimizer-params: {"momentum": 0.9}
  stochastic-rounding: ON
  eight-bit-transfer: True
  l2-regularization: 1e-5
  lr-schedule: cosine
  lr-schedule-params: {"initial_learning_rate": 1e-3, "epochs_to_total_decay": 100}
  label-smoothing: 0.1
child:
  <<: *base
  model-name: resnet18
  gradient-accum: 6
  lr-schedule-params: {"initial_learning_rate": 2e-3}
  pipeline-splits: [conv2_block2_out]
  available-memory-proportion: [15, 15, 20, 20]
  label-smoothing:
"""


def test_a_named_recipe_inherits_overrides_graphcores_defaults_and_yields_to_flags(tmp_path, monkeypatch):
    (tmp_path / "configs.yml").write_text(NAMED)
    monkeypatch.chdir(tmp_path)
    options, base = config.gather("child", None, {"loss-scaling": "64"})
    _, recipe = dry_run_recipe(options, lambda: "32.32", base)
    expected = {
        **{"model-name": "resnet18", "precision": "16.16", "l2-regularization": 1e-5, "label-smoothing": None},
        **{"lr-schedule-params": {"initial_learning_rate": 2e-3}, "loss-scaling": 64, "num-epochs": 1},
        **{"micro-batch-size": 1, "crop-area": 0.05, "clean-dir": False, "lr-warmup-params": None},
    }
    assert recipe.to_options().items() >= expected.items()
    assert ignored_options(recipe) == ["available-memory-proportion", "eight-bit-transfer"]
    plan = make_plan(recipe)
    assert (plan.accumulation, plan.loss_scale, plan.stochastic_rounding) == (6, 64, True)
    with pytest.raises(InputError, match="no recipe 'chlid'; did you mean child"):
        config.gather("chlid", "configs.yml", {})
    with pytest.raises(InputError, match=r"use --config-path configs\.yml --config base"):
        config.gather("configs.yml", None, {})


@pytest.mark.parametrize("name", config.BUILT_IN)
def test_a_built_in_recipe_has_no_unused_option_and_says_whether_it_was_measured(name):
    options, base = config.gather(name, None, {})
    _, recipe = dry_run_recipe(options, lambda: "32.32", base)
    assert not ignored_options(recipe)
    assert config.BUILT_IN[name].read_text().splitlines()[1] in ("# Measured.", "# Not measured.")


def test_another_optimizer_does_not_inherit_the_recipes_settings():
    recipe = job(optimizer="adamw").recipe
    assert (recipe.optimizer_params.stated(), recipe.learning_rate, recipe.l2_regularization) == ({}, 1e-3, 0)


def test_throughput_leaves_out_the_first_epoch_and_validation():
    now = [0]
    throughput, rates = Throughput(lambda: now[0]), []
    for seconds, ends_epoch in [(100, False), (20, True), (4, False), (1, True), (5, False)]:
        now[0] += seconds
        throughput.add(100, ends_epoch=ends_epoch)
        rates.append(throughput.samples_per_second)
        with throughput.paused():
            now[0] += 1000
    assert rates == [1, 5, 25, 40, 30]
