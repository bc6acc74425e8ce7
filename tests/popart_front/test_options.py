"""Each option acts, is refused by name, or is a hint."""

import numpy as np
import pytest

import popart
from popart.options import HINTS
from tests.popart_front.sessions import run, session_for, weights_of


def logarithm(dtype=np.float32):
    builder = popart.Builder()
    x, w = builder.addInputTensor(dtype, [2], "x"), builder.addInitializedInputTensor(np.ones(2, dtype), "w")
    y = builder.aiOnnx.log([builder.aiOnnx.mul([x, w])])
    return builder, builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)


def test_options_have_fixed_fields_and_share_no_defaults():
    options = popart.SessionOptions()
    options.engineOptions["debug.instrument"], options.batchSerializationSettings.factor = "true", 4
    assert (popart.SessionOptions().engineOptions, popart.SessionOptions().batchSerializationSettings.factor) == ({}, 0)
    with pytest.raises(AttributeError, match=r"'enablePipelinig'.*enablePipelining"):
        options.enablePipelinig = True


def test_hints_change_nothing():
    (builder, loss), inputs = logarithm(), {"x": np.array([2, 3], np.float32)}
    flipped = {name: not value for name, value in HINTS.items() if isinstance(value, bool)}
    flipped["hardwareInstrumentations"] = {popart.Instrumentation.Outer, popart.Instrumentation.Inner}
    flipped["replicatedCollectivesSettings"] = popart.ReplicatedCollectivesSettings(mergeAllReduceCollectives=True)
    np.testing.assert_equal(*(run(session_for(builder, ["w"], loss, **hints), inputs) for hints in ({}, flipped)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"accumulationFactor": 2}, "accumulationFactor is 2, but enableGradientAccumulation is off"),
        ({"replicatedGraphCount": 2}, "replicatedGraphCount is 2, but enableReplicatedGraphs is off"),
        ({"replicatedGraphCount": 0, "enableReplicatedGraphs": True}, "replicatedGraphCount must be a whole number"),
        ({"enableGradientAccumulation": True}, "enableGradientAccumulation is for training"),
        ({"enableDistributedReplicatedGraphs": True}, "enableDistributedReplicatedGraphs is not supported"),
        ({"accumulationAndReplicationReductionType": popart.ReductionType.NoReduction}, "must be Sum or Mean"),
    ],
)
def test_invalid_options_are_refused_by_name(settings, message):
    (builder, loss), device = logarithm(), popart.DeviceManager().createCpuDevice()
    options = popart.SessionOptions(**settings)
    with pytest.raises(popart.popart_exception, match=message):
        popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [loss]), device, userOptions=options)


def test_a_session_without_an_engine_does_not_run():
    builder, loss = logarithm()
    with pytest.raises(popart.popart_exception, match="compileEngine"):
        run(session_for(builder, [loss], compileEngine=False), {"x": np.ones(2, np.float32)})


@pytest.mark.parametrize("training", [False, True])
def test_floating_point_checks_name_the_node(training):
    (builder, loss), bad = logarithm(), {"x": np.array([1, -1], np.float32)}
    assert np.isnan(run(session_for(builder, [loss], loss if training else None), bad)[loss])
    session = session_for(builder, [loss], loss if training else None, enableFloatingPointChecks=True)
    with pytest.raises(popart.poplar_application_runtime_error, match=r"NaN.*Log"):
        run(session, bad)
    assert run(session, {"x": np.ones(2, np.float32)})[loss] == 0


def test_automatic_loss_scaling_backs_off_until_the_gradients_fit():
    (builder, loss), scale = logarithm(np.float16), popart.reservedLossScalingPrefix() + "FLOAT"
    optimizer = popart.SGD({"defaultLearningRate": (0.25, True), "lossScaling": (2.0**17, False)})
    settings = {"automaticLossScalingSettings": popart.AutomaticLossScalingSettings(enabled=True)}
    session = session_for(builder, [scale, "w"], loss, optimizer, batches=3, **settings)
    anchors = run(session, {"x": np.ones(6, np.float16)})
    assert anchors[scale].tolist() == [2**16, 2**15, 2**15]
    assert anchors["w"][:, 0].tolist() == [1, 1, 0.75]


def test_stochastic_rounding_keeps_updates_too_small_for_float16():
    builder = popart.Builder()
    w = builder.addInitializedInputTensor(np.ones(4000, np.float16))
    loss = builder.aiGraphcore.identityloss([w], popart.ReductionType.Sum)
    for enabled in False, True:
        session = session_for(builder, [], loss, popart.ConstSGD(1e-4), enableStochasticRounding=enabled)
        session.setRandomSeed(0)
        run(session, {})
        assert 1 - weights_of(session, w)[0].mean(dtype=float) == pytest.approx(1e-4 * enabled, rel=0.15)


@pytest.mark.parametrize("strided", [False, True])
def test_group_norm_groups_its_channels_as_the_option_says(strided):
    builder, values = popart.Builder(), np.array([[0, 1, 10, 21]], np.float32)
    x = builder.addInputTensor(popart.TensorInfo(values))
    affine = [builder.addInitializedInputTensor(np.full(4, value, np.float32)) for value in (1, 0)]
    y = builder.aiGraphcore.groupnormalization([x, *affine], 2)[0]
    found = run(session_for(builder, [y], groupNormStridedChannelGrouping=strided), {x: values})[y]
    np.testing.assert_allclose(found, [[-1, -1, 1, 1] if strided else [-1, 1, -1, 1]], atol=1e-4)


def test_patterns_store_their_settings():
    assert popart.Patterns().InPlace
    assert not popart.Patterns(popart.PatternsLevel.NoPatterns).PreUniRepl
    patterns = popart.Patterns(["PostNRepl"]).enableRuntimeAsserts(False).enablePattern("Mine", True)
    patterns.OpToIdentity = True
    assert all(map(patterns.isPatternEnabled, ["PostNRepl", "Mine", "OpToIdentity"]))
    assert not patterns.InPlace
