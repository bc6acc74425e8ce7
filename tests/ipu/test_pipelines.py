from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import layers

from tests.keras_models import CASES, CallCounter, TanhCounter, assert_same_weights, compiled, floats, labels, mlp
from treadle import DimensionError, Plan
from treadle.ipu import PipelineSchedule, PipelineStage
from treadle.ipu.ipu_strategy import IPUStrategy
from treadle.keras import accelerate
from treadle.vision.models import ModelFactory

X, Y = floats(16, 8, 8, 3), labels(16)


def diamond(*stages):
    first, second, third = map(PipelineStage, stages) if stages else [nullcontext()] * 3
    inputs = keras.Input((8, 8, 3))
    with first:
        pooled = layers.MaxPooling2D(name="pool")(inputs)
        left = layers.Conv2D(3, 4, name="left")(pooled)
    with second:
        added = layers.Add(name="add")([left, layers.Conv2D(3, 4, name="right")(pooled)])
    with third:
        return keras.Model(inputs, layers.Softmax(name="end")(layers.Flatten(name="flat")(added)))


def stages_in(model):
    return {item.layer.name: item.pipeline_stage for item in model.get_pipeline_stage_assignment()}


def make_plan(model):
    return model.fit.__self__.setup(2, training=True).plan


def test_splits_and_pipeline_stage_blocks_give_the_same_stages(scope):
    model = ModelFactory.configure_model(diamond(), 1, ["right", "flat"], [], "Grouped", [])
    expected = [("pool", 0), ("left", 0), ("right", 1), ("add", 1), ("flat", 2), ("end", 2)]
    assert list(stages_in(model).items()) == list(stages_in(diamond(0, 1, 2)).items()) == expected
    model.reset_pipeline_stage_assignment()
    assert set(stages_in(model).values()) == {None}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pipeline_splits": ["foo"]}, NameError, "'foo', which is not a layer"),
        ({"pipeline_splits": ["conv2d_1", "conv2d"]}, NameError, "'conv2d', which is not a layer"),
        ({"pipeline_splits": ["flatten", "conv2d_1"]}, NameError, "'conv2d_1' is not after 'flatten'"),
        ({"device_mapping": [0, 1]}, DimensionError, "2 entries for 3 stages"),
        ({"device_mapping": [1, 2, 3]}, DimensionError, "must number its devices from 0"),
        ({"available_memory_proportion": [60, 30]}, DimensionError, "give 1 or 6"),
        ({"pipeline_schedule": "Fast"}, ValueError, "use Grouped, Interleaved or Sequential"),
        ({"pipeline_splits": [], "pipeline_schedule": "Fast"}, ValueError, "pipeline_schedule='Fast'"),
        ({"pipeline_splits": [], "device_mapping": [0, 1]}, DimensionError, "2 entries for 1 stages"),
        ({"pipeline_splits": "flatten"}, ValueError, "use a list of names"),
    ],
)
def test_configure_model_refuses_invalid_options(options, error, message):
    with IPUStrategy().scope():
        model = ModelFactory.create_model("toy_model", (28, 28, 1), 10)
    with pytest.raises(error, match=message):
        ModelFactory.configure_model(model, 1, **{"pipeline_splits": ["conv2d_1", "flatten"]} | options)


def test_configure_model_discards_the_options_of_the_previous_call(configure, scope, warned):
    configure(4)
    model = compiled(diamond)
    for count, splits, mapping, replicas in [
        (2, ["right"], [0, 0], 4),
        (3, ["right"], [], 2),
        (4, None, None, 4),
        (5, ["right", "flat"], None, 1),
    ]:
        plan = make_plan(ModelFactory.configure_model(model, count, splits, mapping, "Grouped", None))
        assert (plan.accumulation, plan.replicas) == (count, replicas)
    assert not warned()


def test_configure_model_without_splits_keeps_the_stages_of_blocks(configure, scope):
    configure(4)
    model = ModelFactory.configure_model(compiled(lambda: diamond(0, 1, 2)), 1, ["flat"])
    plan = make_plan(ModelFactory.configure_model(model, 2, [], [0, 1, 0], PipelineSchedule.Sequential))
    assert stages_in(model) == stages_in(diamond(0, 1, 2))
    assert (plan.accumulation, plan.replicas, plan.schedule) == (2, 2, "sequential")


def test_configure_model_takes_a_subclassed_model_only_without_splits(scope):
    class Doubler(keras.Model):
        def call(self, x):
            return 2 * x

    assert make_plan(ModelFactory.configure_model(compiled(Doubler), 3, [])).accumulation == 3
    with pytest.raises(ValueError, match="has a custom `call`"):
        ModelFactory.configure_model(Doubler(), 3, ["dense"])


@pytest.mark.parametrize(
    ("stages", "unused", "updates"),
    [((0, 1, 2), "set_gradient_accumulation_options", 4), ((), "set_pipelining_options", 2)],
)
def test_options_that_do_not_apply_are_reported_once_in_training(scope, warned, stages, unused, updates):
    model = compiled(lambda: diamond(*stages))
    model.set_pipelining_options(2)
    model.set_gradient_accumulation_options(4)
    model.predict(X, verbose=0)
    assert not warned()
    model.fit(X, Y, batch_size=4, epochs=2, verbose=0)
    assert [message.split(":")[0] for message in warned()] == [f"{unused} has no effect"]
    assert model.optimizer.iterations.numpy() == updates


def test_operations_in_a_block_join_its_stage_and_are_saved(scope, tmp_path, warned):
    inputs = keras.Input((4,))
    with PipelineStage(0):
        h = layers.Dense(4)(inputs)
        h = (h + h) * 2
    with PipelineStage(1):
        model = keras.Model(inputs, keras.ops.mean(-keras.ops.tanh(h[:, :2]), axis=-1))
    model.set_pipelining_options(2)
    model.compile("sgd", "mse")
    x = floats(8, 4)
    model.fit(x, x[:, 0], batch_size=2, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for one in (model, loaded):
        assert list(stages_in(one).values()) == [0, 0, 0, 1, 1, 1, 1]
        one.fit(x, x[:, 0], batch_size=2, shuffle=False, verbose=0)
    kernel, bias = model.get_weights()
    expected = -np.tanh(4 * (x @ kernel + bias)[:, :2]).mean(-1)
    np.testing.assert_allclose(loaded.predict(x, verbose=0), expected, atol=1e-5)
    assert not warned()


@pytest.mark.parametrize(
    ("ipus", "mapping", "schedule", "replicas"),
    [(4, None, "grouped", 1), (8, None, PipelineSchedule.Interleaved, 2), (4, [0, 1, 0], "Sequential", 2)],
)
def test_a_pipeline_ends_with_the_weights_of_the_unsplit_model(configure, ipus, mapping, schedule, replicas):
    expected = accelerate(compiled(diamond), Plan(2, replicas=replicas, accumulation=2, reduction="sum"))
    configure(ipus, allow_recompute=True)
    with IPUStrategy().scope():
        model = compiled(lambda: diamond(0, 1, 2))
    model.set_pipelining_options(2, mapping, pipeline_schedule=schedule)
    for one in (model, expected):
        one.fit(X, Y, batch_size=2, verbose=0)
    assert_same_weights(model, expected)
    assert model.optimizer.iterations.numpy() == 4 // replicas


@pytest.mark.parametrize(("allowed", "expected"), [(False, 8), (True, 12)])
def test_allow_recompute_runs_all_stages_but_the_last_twice(configure, scope, allowed, expected):
    configure(2, allow_recompute=allowed)
    early, late, x = CallCounter(), CallCounter(), floats(16, 4)
    model = compiled(lambda: keras.Sequential([keras.Input((4,)), layers.Dense(3), early, late, layers.Softmax()]))
    model.set_pipeline_stage_assignment([0, 0, 1, 1])
    model.set_pipelining_options(2)
    model.fit(x, Y, batch_size=4, verbose=0)
    early.runs = late.runs = 0  # Keras has also run them to find shapes.
    with TanhCounter() as tanh:
        model.fit(x, Y, batch_size=4, verbose=0)
    assert [early.runs, late.runs, tanh.runs] == [4, 4, expected]


def test_stages_need_not_follow_the_graphs_order(scope):
    model = compiled(diamond)
    assignment = model.get_pipeline_stage_assignment()
    for item, stage in zip(assignment, [0, 1, 0, 1, 1, 1], strict=True):
        item.pipeline_stage = stage
    model.set_pipeline_stage_assignment(assignment)
    model.set_pipelining_options(1)
    expected = compiled(diamond)
    for one in (model, expected):
        one.fit(X, Y, batch_size=4, verbose=0)
    assert_same_weights(model, expected)


def test_nested_and_shared_models_are_listed_by_call_and_saved(scope, tmp_path):
    model = CASES["two_headed"][0]()
    first, second, *rest = assignment = model.get_pipeline_stage_assignment()
    assert [(item.nested_model.name, item.node_index) for item in (first, second)] == [("encoder", 0), ("encoder", 1)]
    assert [layer.name for layer in rest[0].inbound_layers] == ["encoder", "encoder"]
    for stage, items in enumerate([first.pipeline_stage_assignments, second.pipeline_stage_assignments, rest]):
        for item in items:
            item.pipeline_stage = stage
    model.set_pipeline_stage_assignment(assignment)
    model.save(tmp_path / "model.keras")

    lines = []
    keras.saving.load_model(tmp_path / "model.keras").print_pipeline_stage_assignment_summary(print_fn=lines.append)
    assert [line.split()[-1] for line in lines[3:-1]] == list("0011222")
    assert lines[7].split() == ["both", "(Concatenate)", "(0)", "encoder,", "encoder", "2"]


def test_saved_options_and_stages_load_inside_a_scope_and_are_ignored_outside(tmp_path):
    with IPUStrategy().scope():
        model = compiled(lambda: diamond(0, 1, 2))
        model.set_pipelining_options(4)
        model.optimizer.build(model.trainable_weights)
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    plain = keras.saving.load_model(tmp_path / "model.keras")
    for one in (loaded, plain):
        one.fit(X, Y, batch_size=2, verbose=0)
    assert stages_in(loaded) == stages_in(model)
    assert (loaded.optimizer.iterations.numpy(), plain.optimizer.iterations.numpy()) == (2, 8)


def test_a_sequential_model_takes_stages_from_blocks_or_a_list_of_numbers(scope):
    model = keras.Sequential([keras.Input((4,))])
    for stage, name in enumerate("ab"):
        with PipelineStage(stage):
            model.add(layers.Dense(2, name=name))
    assert stages_in(model) == {"a": 0, "b": 1}
    model.set_pipeline_stage_assignment([0, 0])
    assert stages_in(model) == {"a": 0, "b": 0}
    with pytest.raises(ValueError, match="rise by 0 or 1"):
        model.set_pipeline_stage_assignment([0, 2])


def test_the_block_that_calls_a_layer_overrides_the_block_that_created_it(scope):
    with PipelineStage(0):
        first, second = layers.Dense(2, name="a"), layers.Dense(2, name="b")
    inputs = keras.Input((4,))
    x = first(inputs)
    with PipelineStage(1):
        assert stages_in(keras.Model(inputs, second(x))) == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("stages", "reorder", "message"),
    [
        ([0, 0, 0, 0, 0, 0], lambda items: items[1:], "covers 5 layer calls, but the model has 6"),
        ([0, 0, 0, 0, 0, 0], lambda items: items[::-1], "has end where pool belongs"),
        ([0, 0, 0, 0, 0, 0], lambda items: [0] * 6, "not one of the objects"),
        ([0, 0, None, 0, 0, 0], list, "right has no pipeline stage"),
        ([0, 1, 0, 0, 1, 1], list, "add is in stage 0, but takes an input from left in the later stage 1"),
        ([0, 0, 0, 0, 2, 2], list, "no gap"),
    ],
)
def test_a_bad_assignment_raises_an_error_that_names_the_cause(scope, stages, reorder, message):
    model = diamond()
    assignment = model.get_pipeline_stage_assignment()
    for item, stage in zip(assignment, stages, strict=True):
        item.pipeline_stage = stage
    with pytest.raises(ValueError, match=message):
        model.set_pipeline_stage_assignment(reorder(assignment))


def test_a_pipeline_that_cannot_run_is_refused(configure, scope):
    model = compiled(lambda: diamond(0, 1, 2))
    with pytest.raises(ValueError, match="needs set_pipelining_options"):
        model.fit(X, Y)
    configure(2)
    with pytest.raises(DimensionError, match="needs 3 devices, but auto_select_ipus=2"):
        model.predict(X)
    with PipelineStage(0):
        tagged = layers.Dense(4)
    with pytest.raises(ValueError, match="hidden has no pipeline stage"):
        keras.Sequential([tagged, *mlp().layers]).predict(floats(2, 4))


def test_a_misplaced_block_is_refused():
    with pytest.raises(RuntimeError, match="only works inside"), PipelineStage(0):
        pass
    with IPUStrategy().scope(), PipelineStage(0), pytest.raises(RuntimeError, match="nested"), PipelineStage(1):
        pass
    with pytest.raises(ValueError, match="pipeline_stage=-1"):
        PipelineStage(-1)
