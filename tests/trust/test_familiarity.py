"""The score for unfamiliar images, against scikit-learn's probabilistic PCA, and in ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from treadle.vision.networks import onnx_familiarity
from treadle.vision.networks.familiarity import Familiarity, Gaussian


def features(count, seed=0, width=24):
    generator, mixing = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(4, width))
    return (1 + generator.normal(size=(count, 4)) @ mixing + generator.normal(0, 0.2, (count, width))).astype(
        np.float32
    )


def fit(training, held_out=None):
    return Familiarity.fit(training, np.arange(len(training)) % 5, held_out)


@pytest.mark.parametrize("count", [15, 200])
def test_distances_are_those_of_probabilistic_pca(count):
    training, new = features(count), features(20, 1)
    pca, centred = PCA(3).fit(unit := normalize(training.astype(float))), normalize(new) - unit.mean(0)
    # scikit-learn divides by count - 1, and spreads the noise only over the directions that the images span.
    pca.noise_variance_ *= (min(unit.shape) - 3) / (24 - 3)
    expected = (centred @ np.linalg.inv(pca.get_covariance()) * centred).sum(1) * count / (count - 1)
    np.testing.assert_allclose(Gaussian.fit(training, 3).squared_distances(new), expected, rtol=1e-4)


def test_few_new_images_of_the_same_kind_are_unfamiliar_and_nearly_all_others_are():
    gaussian = Familiarity.model_validate_json(fit(features(500)).model_dump_json()).gaussian()
    assert 0.005 < (gaussian.squared_distances(features(4000, 1)) > 1).mean() < 0.035
    assert (gaussian.squared_distances(np.random.default_rng(0).normal(size=(200, 24))) > 1).all()


def test_the_limit_allows_for_held_out_images_that_lie_further_out():
    def new(seed):
        return features(500, seed) + np.random.default_rng(seed).normal(0, 0.5, (500, 24))

    assert (fit(features(200)).gaussian().squared_distances(new(2)) > 1).mean() > 0.5
    assert (fit(features(200), new(1)).gaussian().squared_distances(new(2)) > 1).mean() < 0.05


@pytest.mark.parametrize("opset", [7, 18])
@pytest.mark.parametrize("training", [features(100), np.ones((20, 24), np.float32), np.zeros((20, 3), np.float32)])
def test_onnx_runtime_gives_the_same_scores_also_for_features_that_never_vary(training, opset):
    familiarity, new = fit(training), features(5, 1, 30)
    assert np.median(familiarity.gaussian().squared_distances(training)) < 1
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    weight = numpy_helper.from_array(np.ones((30, 2), np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "head", inputs, outputs, [weight])
    onnx_familiarity.append(graph, familiarity)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(["unfamiliarity"], {"x": new})
    np.testing.assert_allclose(found, familiarity.gaussian().squared_distances(new), rtol=1e-4)


def test_too_few_images_give_no_score_and_a_damaged_one_is_refused():
    assert fit(features(9)) is None
    with pytest.raises(ValueError, match="reshape"):
        Familiarity.model_validate(fit(features(50)).model_dump() | {"width": 5})
