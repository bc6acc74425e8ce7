"""Compares a lowered model with a copy that runs on stock Keras."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers, ops

from treadle import Plan, Trainer
from treadle.keras import lower
from treadle.keras.context import POOLED
from treadle.keras.lowerings import LOWERINGS, find_lowering
from treadle.vision.models import ModelFactory

IMAGE = (7, 6, 4)


class Gate(layers.Layer):
    """A custom layer with a weight, state, a loss and a training flag."""

    def build(self, shape):
        self.gain = self.add_weight((shape[-1],), "random_normal")
        self.total = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.total.assign(self.total + ops.mean(x))
        self.add_loss(0.1 * ops.mean(x**2))
        return ops.tanh(x * self.gain) * (2 if training else 1)


class NormThenTanh(layers.BatchNormalization):
    def call(self, x, training=None):
        return ops.tanh(super().call(x, training=training))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = layers.Dense(3, use_bias=False), layers.BatchNormalization()

    def call(self, x):
        return self.norm(self.dense(x))


def after_conv(layer):
    """The convolution in front has a gradient only if the layer passes one back."""
    return keras.Sequential([keras.Input(IMAGE), layers.Conv2D(4, 1), layer])


def branching():
    a, b = keras.Input(IMAGE), keras.Input(IMAGE)
    inner = keras.Sequential([keras.Input(IMAGE), layers.Conv2D(4, 1), layers.BatchNormalization(momentum=0.5), Gate()])
    fixed = keras.Sequential([keras.Input(IMAGE), layers.BatchNormalization()])
    x, y = inner(a), fixed(inner(b * 2 + 1), training=False)
    joined = layers.Concatenate(axis=2)([layers.Add()([x, y, a]), ops.sin(x)])
    return keras.Model([a, b], {"joined": joined, "side": layers.Dense(2)(x)})


def masked():
    ids = keras.Input((5,), dtype="int32")
    x = layers.Dense(4)(layers.Embedding(4, 3, mask_zero=True)(ids))
    return keras.Model(ids, layers.GlobalAveragePooling1D()(layers.BatchNormalization()(x)))


def subclassed():
    model = Subclassed()
    model(np.zeros((1, *IMAGE), "float32"))
    return model


LOWERED = [
    lambda: layers.Conv2D(3, 3, activation="relu", kernel_regularizer="l2"),
    lambda: layers.Conv2D(3, 3, strides=2, padding="same", use_bias=False),
    lambda: layers.Conv2D(6, (2, 3), padding="same", dilation_rate=(3, 2), groups=2, activation="elu"),
    lambda: layers.DepthwiseConv2D(3, strides=2, padding="same", depth_multiplier=2),
    lambda: layers.Dense(3, activation="softmax"),
    lambda: layers.BatchNormalization(momentum=0.6),
    lambda: layers.BatchNormalization(axis=2, center=False, scale=False, momentum=0.6),
    lambda: layers.BatchNormalization(trainable=False),
    lambda: layers.LayerNormalization(),
    lambda: layers.LayerNormalization(axis=(1, 3), center=False),
    lambda: layers.MaxPooling2D(3, strides=2, padding="same"),
    lambda: layers.MaxPooling2D(1, strides=2),
    lambda: layers.AveragePooling2D((2, 3), strides=1),
    lambda: layers.GlobalAveragePooling2D(keepdims=True),
    lambda: layers.ZeroPadding2D(((1, 2), (0, 3))),
    lambda: layers.ZeroPadding2D(((1, 2), (0, 3)), data_format="channels_first"),
    lambda: layers.Rescaling([1, 2, 3, 4], -0.5),
    lambda: layers.Flatten(),
    lambda: layers.Softmax(),
    lambda: layers.ReLU(max_value=0.5),
    *(lambda name=name: layers.Activation(name) for name in ("relu6", "gelu", "silu", "sigmoid", "tanh")),
]
THROUGH_KERAS = [
    Gate,
    NormThenTanh,
    lambda: layers.Conv2D(3, 2, data_format="channels_first"),
    lambda: layers.Dense(3, activity_regularizer="l1"),
    lambda: layers.Dense(3, activation=layers.PReLU()),
    lambda: layers.AveragePooling2D(3, padding="same"),
    lambda: layers.ReLU(negative_slope=0.1),
    lambda: layers.TimeDistributed(layers.LSTM(3)),
]
DROPOUTS = [layers.Dropout, layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D]


def identical_pair(build, x):
    ours, stock = build(), build()
    for model in (ours, stock):
        model(x)  # Some layers create their weights only when called.
    generator = np.random.default_rng(0)
    weights = [
        weight + generator.uniform(0, 0.3, weight.shape) if weight.ndim < 2 else weight for weight in ours.get_weights()
    ]
    ours.set_weights(weights)
    stock.set_weights(weights)
    return ours, stock


def cosine_loss(output, target=None):
    """A loss whose gradient differs for every element."""
    leaves = keras.tree.flatten(output)
    return sum((leaf.flatten() * torch.arange(leaf.numel(), device=leaf.device).cos()).sum() / 10 for leaf in leaves)


def assert_like_stock(build, x, *, compile="off", tolerance=1e-5):
    ours, stock = identical_pair(build, x)
    # With a rate of 1, the change in a weight is its gradient.
    trainer = Trainer(lower(ours), cosine_loss, torch.optim.SGD(ours.parameters(), 1), Plan(5, compile=compile))
    close = {"atol": tolerance, "rtol": tolerance, "check_device": False, "check_stride": False}
    torch.testing.assert_close(trainer.predict(x), stock(x, training=False), **close)

    out = trainer.run([(x, None)], outfeed=["output"])
    output = stock(x, training=True)
    loss = cosine_loss(output) + sum(stock.losses)
    loss.backward()
    torch.optim.SGD(stock.parameters(), 1).step()

    assert not trainer.compiled
    torch.testing.assert_close(out["output"][0, 0], keras.tree.flatten(output)[0], **close)
    torch.testing.assert_close(out["loss"][0, 0], loss, **close)
    torch.testing.assert_close(
        {v.path: v.value for v in ours.weights},
        {v.path: theirs.value for v, theirs in zip(ours.weights, stock.weights, strict=True)},
        **close,
    )


@pytest.fixture(autouse=True)
def keras_seed():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize("layer", LOWERED + THROUGH_KERAS, ids=lambda layer: type(layer()).__name__)
def test_a_layer_matches_stock_keras_in_outputs_gradients_and_statistics(layer):
    assert (find_lowering(after_conv(layer()).layers[-1]) is not None) == (layer in LOWERED)
    assert_like_stock(lambda: after_conv(layer()), torch.randn(5, *IMAGE))


def test_every_lowering_has_a_comparison_with_stock_keras():
    assert set(LOWERINGS) == {type(layer()) for layer in LOWERED} | {layers.Add, layers.Concatenate, *DROPOUTS}


@pytest.mark.parametrize("compile", ["off", "on"])  # A custom layer runs uncompiled either way.
def test_shared_nested_and_custom_layers_match_stock_keras(compile):
    assert_like_stock(branching, (torch.randn(5, *IMAGE), torch.randn(5, *IMAGE)), compile=compile)


def test_masks_pass_through_layers_that_have_a_lowering():
    assert_like_stock(masked, torch.tensor([[1, 2, 3, 0, 0], [3, 0, 0, 0, 0], [1, 1, 2, 2, 3]]))


def test_a_subclassed_model_matches_stock_keras():
    assert_like_stock(subclassed, torch.randn(5, *IMAGE))


def test_batch_norm_over_a_single_value_matches_stock_keras():
    assert_like_stock(lambda: keras.Sequential([keras.Input((3,)), layers.BatchNormalization()]), torch.randn(1, 3))


@pytest.mark.parametrize("name", ["toy_model_bn", "cifar_resnet8", "resnet18"])
def test_a_whole_network_matches_stock_keras(name):
    def build():
        return ModelFactory.create_model(name, (40, 40, 3), 3, norm_layer={"name": "batch_norm", "momentum": 0.5})

    assert_like_stock(build, torch.randn(5, 40, 40, 3), tolerance=1e-4)


def test_logits_true_returns_the_input_of_the_final_softmax():
    model = ModelFactory.create_model("toy_model")
    x, y = torch.rand(4, 32, 32, 3) * 1e4, torch.arange(4)
    trainer = Trainer(lower(model, logits=True), F.cross_entropy, torch.optim.SGD(model.parameters()), Plan(4))
    torch.testing.assert_close(trainer.predict(x).softmax(-1), model(x).detach().cpu())
    # Keras clips probabilities at 1e-7, which caps its loss at 16.1 and zeroes the gradient.
    assert 100 < trainer.evaluate([(x, y)])["loss"] < float("inf")


def test_pooled_statistics_are_updated_once_per_update_with_graphcores_formula():
    model = keras.Sequential([keras.Input((2, 3)), layers.BatchNormalization(momentum=0.8)])
    setattr(model.layers[0], POOLED, True)
    # [update, micro-step, replica, sample, position, channel]
    data = np.random.default_rng(0).normal(size=(2, 3, 4, 5, 2, 3)) + np.arange(4).reshape(4, 1, 1, 1)
    plan = Plan(5, replicas=4, norm_group=2, accumulation=3)
    Trainer(lower(model), cosine_loss, torch.optim.SGD(model.parameters()), plan).run(
        (x, None) for x in data.reshape(-1, 5, 2, 3)
    )

    mean, variance = np.zeros(3), np.ones(3)
    for steps in data.reshape(2, 3, -1, 3):
        mean = 0.8 * mean + 0.2 * steps.mean(1).mean(0)
        variance = 0.8 * variance + 0.2 * steps.var(1, ddof=1).mean(0)
    np.testing.assert_allclose(model.get_weights()[2:], [mean, variance], rtol=1e-5)


@pytest.mark.parametrize(
    ("layer", "shape", "shared_axes"),
    [
        (lambda: layers.Dropout(0.25, seed=1), (20, 20), ()),
        (lambda: layers.Dropout(0.25, noise_shape=(None, 1, 400)), (2, 400), (1,)),
        (lambda: layers.SpatialDropout1D(0.25), (2, 400), (1,)),
        (lambda: layers.SpatialDropout2D(0.25), (2, 2, 400), (1, 2)),
        (lambda: layers.SpatialDropout3D(0.25), (2, 2, 2, 400), (1, 2, 3)),
        (lambda: layers.TimeDistributed(layers.Dropout(0.25)), (20, 20), ()),
        (lambda: layers.TimeDistributed(layers.Dropout(0.25, seed=1)), (20, 20), ()),
    ],
)
def test_dropout_repeats_with_the_plans_seed_and_differs_by_step_and_replica(layer, shape, shared_axes):
    def outputs():
        model = keras.Sequential([keras.Input(shape), layer(), layers.Dense(1)])
        trainer = Trainer(lower(model), cosine_loss, torch.optim.SGD(model.parameters()), Plan(4, replicas=2, seed=1))
        name = model.layers[0].name
        return trainer.run([(torch.ones(4, *shape), None)] * 4, outfeed=[name])[name].flatten(0, 1)

    first = outputs()
    assert torch.equal(first, outputs())
    assert len(first.unique(dim=0)) == 4
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean().item() == pytest.approx(1, abs=0.04)
    assert all(first.diff(dim=axis + 1).abs().max() == 0 for axis in shared_axes)


def test_a_checkpoint_loads_into_a_rebuilt_model(tmp_path):
    def build():
        model = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dense(2)])
        return model, Trainer(lower(model), cosine_loss, torch.optim.SGD(model.parameters()), Plan(4))

    (saved, saver), (model, loader) = build(), build()
    saver.save(tmp_path)
    loader.load(tmp_path)
    np.testing.assert_equal(model.get_weights(), saved.get_weights())


def test_what_cannot_be_lowered_is_refused_by_name():
    model = after_conv(layers.Dense(2, name="head"))
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="end in a softmax; head does not"):
        lower(model, logits=True)
    with pytest.raises(ValueError, match="has a constraint"):
        lower(after_conv(layers.Dense(2, kernel_constraint="non_neg")))
    with pytest.raises(ValueError, match="is not built"):
        lower(Subclassed())
    with pytest.raises(ValueError, match="matching Keras dtype policy"):
        Trainer(lower(model), cosine_loss, optimizer, Plan(4, precision="64.64"))
    with pytest.raises(ValueError, match="stateful RNN"):
        lower(keras.Sequential([keras.Input(batch_shape=(4, 2, 2)), layers.GRU(2, stateful=True)]))
    lazy = lower(after_conv(layers.Dense(2, activation=layers.PReLU())))
    with pytest.raises(ValueError, match="call the model once"):
        Trainer(lazy, cosine_loss, optimizer, Plan(4)).predict(torch.ones(1, *IMAGE))
    with pytest.raises(TypeError, match=r"treadle\.keras\.lower"):
        Trainer(model, cosine_loss, optimizer, Plan(4))
