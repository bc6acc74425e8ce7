"""Each mode against its formula in NumPy, and against torch.optim where the two agree."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch

import popart
from popart import AdamMode, AdaptiveMode, WeightDecayMode
from popart import SGDAccumulatorAndMomentum as Storage
from tests.popart_front.sessions import run, session_for, weights_of

RANDOM = np.random.default_rng(0)
START = {"a": RANDOM.normal(size=(3, 2)), "b": RANDOM.normal(size=2) * 30}
STEPS = RANDOM.normal(size=(6, 4, 3))
norm = np.linalg.norm


def session(optimizer, dtype=np.float64, start=START, **settings):
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo(dtype, [4, 3]), "x")
    a, b = (builder.addInitializedInputTensor(value.astype(dtype), name) for name, value in start.items())
    y = builder.aiOnnx.sin([builder.aiOnnx.add([builder.aiOnnx.matmul([x, a]), b])])
    return session_for(
        builder, [], builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum), optimizer, **settings
    )


def trained(optimizer, dtype=np.float64, **settings):
    training = session(optimizer, dtype, batches=len(STEPS), **settings)
    run(training, {"x": STEPS.astype(dtype)})
    return weights_of(training, *START)


def gradients(weights, x):
    slopes = np.cos(x @ weights["a"] + weights["b"])
    return {"a": x.T @ slopes, "b": slopes.sum(0)}


def by_formula(formula, clip=lambda grads: grads):
    """`formula` takes a weight's name, the weight, its gradient, its state and the step's number."""
    weights, states = dict(START), {name: defaultdict(float) for name in START}
    for t, x in enumerate(STEPS, 1):
        grads = clip(gradients(weights, x))
        weights = {name: formula(name, w, grads[name], states[name], t) for name, w in weights.items()}
    return list(weights.values())


def by_torch(make, clip=None):
    weights = {name: torch.tensor(value, requires_grad=True) for name, value in START.items()}
    optimizer = make(list(weights.values()))
    for x in torch.tensor(STEPS):
        optimizer.zero_grad()
        (x @ weights["a"] + weights["b"]).sin().sum().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(weights.values(), clip)
        optimizer.step()
    return [weight.detach().numpy() for weight in weights.values()]


def assert_match(ours, theirs, tolerance=1e-9):
    for actual, expected, start in zip(ours, theirs, START.values(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
        assert np.abs(expected - start).max() > 100 * tolerance


def values(const, scale=1, **settings):
    params = {
        key if key == "nesterov" else f"default{key[0].upper()}{key[1:]}": value for key, value in settings.items()
    }
    return {key: (value, const) for key, value in (params | {"lossScaling": scale}).items()}


def sgd(lr, wd=0, mm=0, dm=0, nesterov=False):
    def formula(name, w, g, state, t):
        d = g + wd * w
        state["v"] = mm * state["v"] + (1 - dm) * d
        return w - lr * (d + mm * state["v"] if nesterov else state["v"])

    return formula


def adam(mode, l2, lr=0.1, wd=0.0, b1=0.9, b2=0.999, eps=1e-6, mwn=10):
    def formula(name, w, g, s, t):
        g = g + wd * w * l2
        s["m"] = b1 * s["m"] + (1 - b1) * g
        s["v"] = np.maximum(b2 * s["v"], abs(g)) if mode == "AdaMax" else b2 * s["v"] + (1 - b2) * g * g
        m, v = (s["m"], s["v"]) if "NoBias" in mode else (s["m"] / (1 - b1**t), s["v"] / (1 - b2**t))
        x = m / ((s["v"] if mode == "AdaMax" else np.sqrt(v)) + eps) + wd * w * (not l2)
        return w - lr * x * (min(norm(w), mwn) / norm(x) if "Lamb" in mode and mwn else 1)

    return formula


def adaptive(mode, l2, tf, lr=0.01, wd=0.0, a=0.99, mm=0.0, eps=1e-6):
    def formula(name, w, g, s, t):
        g, decay = g + wd * w * l2, wd * w * (not l2)
        s["v"] = s["v"] + g * g if mode == "AdaGrad" else a * s.get("v", float(tf)) + (1 - a) * g * g
        s["c"] = a * s["c"] + (1 - a) * g
        v = s["v"] - s["c"] ** 2 if mode == "CenteredRMSProp" else s["v"]
        x = g / np.sqrt(v + eps) if tf else g / (np.sqrt(v) + eps)
        if mode == "AdaDelta":
            x = g * np.sqrt(s["u"] + eps) / np.sqrt(v + eps)
            s["u"] = a * s["u"] + (1 - a) * x * x
        s["z"] = mm * s["z"] + (lr * x if tf and mm else x)
        return w - (s["z"] + decay) * (1 if tf and mm else lr)

    return formula


@pytest.mark.parametrize(("storage", "const", "mm", "nesterov"), list(itertools.product(Storage, *[(1, 0)] * 3)))
def test_sgd_follows_its_formula(storage, const, mm, nesterov):
    settings = {"learningRate": 0.05, "weightDecay": 0.1, "momentum": mm * 0.8, "dampening": 0.3, "nesterov": nesterov}
    optimizer = popart.SGD(values(const, 8, velocityScaling=4, **settings), accumulatorAndMomentum=storage)
    assert_match(trained(optimizer), by_formula(sgd(0.05, 0.1, mm * 0.8, 0.3, nesterov)))


@pytest.mark.parametrize(("mode", "decay", "const"), list(itertools.product(AdamMode, WeightDecayMode, (1, 0))))
def test_adam_follows_its_formula(mode, decay, const):
    params = values(const, 8, learningRate=0.05, weightDecay=0.1, beta1=0.8, beta2=0.9, eps=1e-2, maxWeightNorm=5)
    expected = by_formula(adam(mode.name, decay == WeightDecayMode.L2Regularization, 0.05, 0.1, 0.8, 0.9, 1e-2, 5))
    assert_match(trained(popart.Adam(params, mode, decay, scaled_optimizer_state=bool(const))), expected)


@pytest.mark.parametrize(
    ("mode", "tf", "decay", "mm"),
    [
        case
        for case in itertools.product(AdaptiveMode, (0, 1), WeightDecayMode, (0, 0.7))
        if "RMS" in case[0].name or not case[1]
    ],
)
def test_adaptive_follows_its_formula(mode, tf, decay, mm):
    params = values(not mm, 8, learningRate=0.05, weightDecay=0.1, alpha=0.8, momentum=mm, eps=1e-2)
    expected = by_formula(adaptive(mode.name, decay == WeightDecayMode.L2Regularization, tf, 0.05, 0.1, 0.8, mm, 1e-2))
    assert_match(trained(popart.Adaptive(params, mode, decay, rmsprop_tf_variant=tf)), expected)


@pytest.mark.parametrize(
    ("optimizer", "formula"),
    [
        (popart.SGD(), sgd(0.1)),
        (popart.ConstSGD(0.2, 0.01, 16), sgd(0.2, 0.01)),
        (popart.Adam({}), adam("Adam", False)),
        (popart.Adam({}, AdamMode.Lamb), adam("Lamb", False)),
        (popart.Adam(values(True, maxWeightNorm=0), AdamMode.Lamb), adam("Adam", False)),
        (popart.Adaptive({}), adaptive("RMSProp", False, False)),
    ],
)
def test_the_default_hyperparameters_are_poparts(optimizer, formula):
    assert_match(trained(optimizer), by_formula(formula))


def test_lamb_updates_a_weight_of_zeros():
    training = session(popart.Adam({}, AdamMode.Lamb), start=START | {"b": np.zeros(2)})
    run(training, {"x": STEPS[0]})
    np.testing.assert_allclose(abs(weights_of(training, "b")[0]), 0.1, rtol=1e-4)


L2, COMMON, optim = WeightDecayMode.L2Regularization, {"learningRate": 0.05, "weightDecay": 0.1}, torch.optim


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (popart.SGD(values(0, momentum=0.9, **COMMON)), optim.SGD, {"momentum": 0.9}),
        (popart.SGD(values(1, momentum=0.9, nesterov=1, **COMMON)), optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (popart.Adam(values(0, **COMMON)), optim.AdamW, {"eps": 1e-6}),
        (popart.Adam(values(1, **COMMON), weight_decay_mode=L2), optim.Adam, {"eps": 1e-6}),
        (popart.Adam(values(1, eps=0, **COMMON), AdamMode.AdaMax, L2), optim.Adamax, {"eps": 0}),
        (popart.Adaptive(values(1, **COMMON), AdaptiveMode.AdaGrad, L2), optim.Adagrad, {"eps": 1e-6}),
        (popart.Adaptive(values(1, **COMMON), AdaptiveMode.AdaDelta, L2), optim.Adadelta, {"rho": 0.99}),
        (
            popart.Adaptive(values(0, momentum=0.5, **COMMON), AdaptiveMode.RMSProp, L2),
            optim.RMSprop,
            {"eps": 1e-6, "momentum": 0.5},
        ),
        (
            popart.Adaptive(values(1, **COMMON), AdaptiveMode.CenteredRMSProp, L2),
            optim.RMSprop,
            {"eps": 1e-6, "centered": True},
        ),
    ],
)
def test_a_mode_matches_its_torch_optim_counterpart(ours, theirs, settings):
    assert_match(trained(ours), by_torch(lambda weights: theirs(weights, 0.05, weight_decay=0.1, **settings)))


def test_insert_specific_overrides_some_values_and_inherits_the_rest():
    optimizer = popart.SGD(values(False, momentum=0.5, **COMMON))
    optimizer.insertSpecific("b", {"learningRate": (0.01, False), "momentum": (0, True)})
    formulas = {"a": sgd(0.05, 0.1, 0.5), "b": sgd(0.01, 0.1)}
    assert_match(trained(optimizer), by_formula(lambda name, *rest: formulas[name](name, *rest)))
    assert [optimizer.learningRates().get(name).val() for name in "ab"] == [0.05, 0.01]


def clipping(names, limit):
    def clip(grads):
        factor = limit / max(np.sqrt(sum(norm(grads[name]) ** 2 for name in names)), limit)
        return grads | {name: grads[name] * factor for name in names}

    return clip


def test_adam_clips_the_unscaled_gradients():
    every, one = [popart.ClipNormSettings.clipAllWeights(0.5)], [popart.ClipNormSettings.clipWeights(["a"], 3)]
    expected = by_torch(lambda weights: optim.Adam(weights, 0.1, eps=1), clip=0.5)
    assert_match(trained(popart.Adam(values(1, 8, eps=1), clip_norm_settings=every)), expected, 1e-6)
    expected = by_formula(adam("Adam", False, eps=1), clipping("a", 3))
    assert_match(trained(popart.Adam(values(1, 8, eps=1), clip_norm_settings=one)), expected)


def test_sgd_clips_the_scaled_gradients():
    optimizer = popart.ConstSGD(0.1, 0.01, 8, [popart.ClipNormSettings(["a", "b"], 24)])
    assert_match(trained(optimizer), by_formula(sgd(0.1, 0.01), clipping("ab", 3)))


@pytest.mark.parametrize("storage", Storage)
def test_sgd_with_momentum_clips_the_velocity(storage):
    velocity = defaultdict(float)

    def clip(grads):
        velocity.update({name: 0.9 * velocity[name] + g for name, g in grads.items()})
        return clipping("ab", 3)(velocity)

    optimizer = popart.SGD(values(1, 8, momentum=0.9), [popart.ClipNormSettings.clipAllWeights(3)], storage)
    assert_match(trained(optimizer), by_formula(sgd(0.1), clip))


def with_schedule(make, dtype=np.float64, **settings):
    training = session(make(1), dtype, **settings)
    for t, x in enumerate(STEPS, 1):
        training.updateOptimizerFromHost(make(t))
        run(training, {"x": x.astype(dtype)})
    return training


@pytest.mark.parametrize("storage", Storage)
def test_new_values_keep_the_state_and_act_a_step_late_in_combined_mode(storage):
    def make(t):
        return popart.SGD(values(False, 2**t, learningRate=0.1 / t, momentum=t / 10, weightDecay=t / 100), [], storage)

    def formula(name, w, g, state, t):
        late = max(t - 1, 1) if storage == Storage.Combined else t
        return sgd(0.1 / t, late / 100, late / 10)(name, w, g, state, t)

    assert_match(weights_of(with_schedule(make), *START), by_formula(formula))


def test_a_compiled_session_follows_new_values_without_compiling_again(caplog):
    def make(t):
        params = values(False, 2**t, learningRate=0.1 / t, weightDecay=0.1, beta1=0.5 + t / 20)
        return popart.Adam(params, AdamMode.Lamb, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(3)])

    def formula(name, w, g, state, t):
        return adam("Lamb", False, 0.1 / t, 0.1, 0.5 + t / 20)(name, w, g, state, t)

    with caplog.at_level("INFO", "treadle"):
        training = with_schedule(make, np.float32, compile="on")
    assert_match(weights_of(training, *START), by_formula(formula, clipping("ab", 3)), 1e-4)
    logged = [record.getMessage() for record in caplog.records if record.name == "treadle"]
    assert logged == ["compiling the training step", "compiling the optimizer step"]


def test_float16_weights_and_state_stay_near_the_formula():
    optimizer = popart.Adam(values(1, 4, eps=0.1), accl1_type=popart.DataType.FLOAT16)
    training = session(optimizer, np.float16, batches=len(STEPS))
    run(training, {"x": STEPS.astype(np.float16)})
    arrays = weights_of(training, "a", "Accl1___a", "Accl2___a")
    assert [array.dtype for array in arrays] == [np.float16, np.float16, np.float32]
    np.testing.assert_allclose(arrays[0], by_formula(adam("Adam", False, eps=0.1))[0], atol=0.03)


def specific(optimizer, name):
    optimizer.insertSpecific(name, {"learningRate": (0.1, False)})
    return optimizer


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (popart.Adam({}), "class is Adam, but the session's is SGD"),
        (
            popart.SGD({"defaultLearningRate": (0.1, True)}),
            "learningRate is the constant 0.1, but the session's is var",
        ),
        (popart.SGD({"defaultLearningRate": (0.1, False), "defaultMomentum": (0.9, True)}), "momentum is the constant"),
        (specific(popart.SGD({"defaultLearningRate": (0.1, False)}), "a"), "learningRate of 'a' is variable"),
        (popart.SGD({"defaultLearningRate": (0.1, False)}, [popart.ClipNormSettings(["a"], 1)]), "clip_norm_settings"),
    ],
)
def test_a_new_optimizer_that_changes_a_fixed_setting_is_refused(new, message):
    with pytest.raises(popart.popart_exception, match=message):
        session(popart.SGD({"defaultLearningRate": (0.2, False)})).updateOptimizerFromHost(new)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: popart.ConstSGD(0), "defaultLearningRate must be above 0"),
        (lambda: popart.SGD({"defaultMomentum": (-0.1, False)}), "defaultMomentum must be 0 or more"),
        (lambda: popart.SGD({"learningRate": (0.1, True)}), "did you mean defaultLearningRate"),
        (lambda: popart.Adam({}).insertSpecific("a", {"momentum": (0.1, True)}), "Adam has no value 'momentum'"),
        (lambda: popart.Adaptive({}, AdaptiveMode.AdaGrad, rmsprop_tf_variant=True), "not AdaGrad"),
        (lambda: session(popart.ConstSGD(1, clip_norm_settings=[popart.ClipNormSettings(["x"], 1)])), "names 'x'"),
    ],
)
def test_an_invalid_value_is_named_in_the_error(make, message):
    with pytest.raises(popart.popart_exception, match=message):
        make()


def test_clipping_bounds_a_nesterov_step():
    training = session(
        popart.SGD(values(1, learningRate=1, momentum=0.5, nesterov=1), [popart.ClipNormSettings(["a"], 0.1)])
    )
    run(training, {"x": STEPS[0]})
    assert norm(weights_of(training, "a")[0] - START["a"]) == pytest.approx(1.5 * 0.1)


def test_values_for_an_unknown_weight_are_refused():
    with pytest.raises(popart.popart_exception, match=r"values for 'aa', which is not an initializer; did you mean a"):
        session(specific(popart.SGD(), "aa"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: popart.Adam({}, L2),
        lambda: popart.Adam({}, mode="Lamb"),
        lambda: popart.SGD({}, accl1Type="FLOAT16"),
        lambda: popart.SessionOptions(syntheticDataMode="Off"),
        lambda: session(popart.SGD()).updateOptimizerFromHost(None),
        lambda: session(popart.SGD()).readWeights({"a": np.zeros((3, 2))}),
        lambda: popart.InferenceSession(b"", popart.DataFlow(1, ["x"]), None, None, popart.SessionOptions()),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused(make):
    with pytest.raises(TypeError, match="takes popart's"):
        make()
