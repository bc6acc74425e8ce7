import keras
import numpy as np
import pytest

from benchmarks import native
from treadle import DimensionError
from treadle.vision.models import ModelFactory, ResNet50, ToyModel
from treadle.vision.models.factory import ARCHITECTURES
from treadle.vision.options.values import MODEL_NAMES

# The parameter counts are the ones that Graphcore's tests expect.
TRAINABLE = {
    "toy_model": 242,
    "toy_model_bn": 266,
    "small_cnn": 9 * (3 * 32 + 32 * 64 + 64 * 64 + 64 * 128 + 128 * 128) + 2 * 416 + 1290,
    "resnet18": 11_693_736,
    "resnet34": 21_801_896,
    "resnet50": 25_557_032,
    "cifar_resnet8": 75_290,
    "cifar_resnet20": 269_722,
    "cifar_resnet32": 464_154,
    "cifar_resnet44": 658_586,
    "cifar_resnet56": 853_018,
}


@pytest.mark.parametrize("name", TRAINABLE)
def test_the_number_of_trainable_parameters(name):
    model = ResNet50() if name == "resnet50" else ModelFactory.create_model(name)
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == TRAINABLE[name]


def test_the_command_line_offers_every_model():
    assert set(MODEL_NAMES) == set(ARCHITECTURES) == set(TRAINABLE)


@pytest.mark.parametrize("name", ["cifar_resnet20", "resnet50"])
def test_the_benchmarks_pytorch_model_has_as_many_parameters(name):
    assert sum(weight.numel() for weight in getattr(native, name)().parameters()) == TRAINABLE[name]


@pytest.mark.parametrize(
    ("name", "layer_names"),
    [
        ("toy_model_bn", "conv2d_0 bn_0 conv2d_1 bn_1 flatten"),
        (
            "resnet50",
            "conv1_pad pool1_pool conv2_block1_0_conv conv2_block2_out conv4_block6_3_bn avg_pool predictions",
        ),
        (
            "cifar_resnet20",
            "conv2_block1_layer1_conv conv3_block1_layer1_conv_ds conv4_block3_post_addition_relu fc_layer",
        ),
    ],
)
def test_layers_have_graphcores_names(name, layer_names):
    wanted = layer_names.split()
    assert [layer.name for layer in ModelFactory.create_model(name).layers if layer.name in wanted] == wanted


def test_the_cifar_shortcut_takes_every_second_pixel_and_appends_zeros():
    model = ModelFactory.create_model("cifar_resnet8", (7, 7, 1))
    ends = [model.get_layer(name).output for name in ("conv2_block1_post_addition_relu", "conv3_block1_shortcut")]
    before, after = keras.Model(model.input, ends).predict(np.arange(49.0).reshape(1, 7, 7, 1), verbose=0)
    np.testing.assert_array_equal(after, np.concatenate([before[:, ::2, ::2], np.zeros((1, 4, 4, 16))], -1))


def test_weights_load_from_a_file(tmp_path):
    saved = ToyModel()
    saved.save_weights(tmp_path / "toy.weights.h5")
    np.testing.assert_equal(ToyModel(weights=tmp_path / "toy.weights.h5").get_weights(), saved.get_weights())


def test_an_impossible_model_is_refused():
    with pytest.raises(NameError, match="no model named 'foo'"):
        ModelFactory.create_model(model_name="foo", input_shape=(32, 32, 3), classes=2)
    with pytest.raises(DimensionError, match="27x27 or more"):
        ToyModel((26, 26, 3))
