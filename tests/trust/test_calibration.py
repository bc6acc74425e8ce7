"""The temperature and the reliability measures, against SciPy, scikit-learn and plain loops."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss

from treadle.vision.scoring import calibration
from treadle.vision.scoring.multi_label import MultiLabel
from treadle.vision.scoring.single_label import SingleLabel


def drawn(temperature, count=4000, *, several=False):
    """Logits, and labels that follow their probabilities at `temperature`."""
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(count, 4)) * 2 * temperature
    if several:
        return logits, (generator.random(logits.shape) < expit(logits / temperature)).astype(np.uint8)
    return logits, (logits / temperature + generator.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("true", [0.3, 1, 4])
def test_the_temperature_minimises_the_cross_entropy(true, several):
    logits, labels = drawn(true, several=several)

    def loss(t):
        return (
            log_loss(labels.ravel(), expit(logits / t).ravel()) if several else log_loss(labels, softmax(logits / t, 1))
        )

    found = calibration.fit_temperature(logits, labels)
    assert found == pytest.approx(minimize_scalar(loss, bounds=(0.1, 10), options={"xatol": 1e-3}).x, rel=0.005)
    assert found == pytest.approx(true, rel=0.06)


def test_a_set_without_mistakes_does_not_make_the_model_certain():
    labels = np.arange(48) % 2
    logits = 3.0 * np.eye(2)[labels]
    assert expit(3 / calibration.fit_temperature(logits, labels)) == pytest.approx(49 / 50)  # Laplace's rule.


@pytest.mark.parametrize("logits", [np.eye(2)[np.arange(19) % 2], np.zeros((40, 2)), np.full((40, 2), np.nan)])
def test_too_few_equal_or_broken_logits_keep_a_temperature_of_1(logits):
    assert calibration.fit_temperature(logits, np.arange(len(logits)) % 2) == 1


def test_the_bins_and_the_error_match_scikit_learn():
    logits, labels = drawn(2)
    reliability = SingleLabel("abcd", temperature=0.8).scores().add(logits, labels).reliability()
    stated, right = softmax(logits / 0.8, 1).max(1), logits.argmax(1) == labels
    frequencies, means = calibration_curve(right, stated, n_bins=10)
    np.testing.assert_allclose([x[1:] for x in reliability.bins()], np.stack([means, frequencies], 1))
    sizes = np.histogram(stated, 10, (0, 1))[0]
    assert reliability.error() == pytest.approx(np.abs(means - frequencies) @ sizes[sizes > 0] / len(labels))


@given(st.lists(st.tuples(st.floats(0, 1), st.sampled_from([True] * 9 + [False])), min_size=1, max_size=150))
def test_a_threshold_accepts_the_most_images_that_reach_its_accuracy(answers):
    stated, right = map(np.array, zip(*answers, strict=True))
    for accuracy, size, threshold in calibration.Reliability(stated, right, stated, right).acceptances():
        kept = [right[stated >= level / 1000] for level in range(1001)]
        assert size == max([len(x) for x in kept if 100 * x.sum() >= accuracy * len(x)], default=0)
        assert size == (0 if threshold is None else (stated >= threshold).sum())


@given(st.floats(0.3, 10), st.lists(st.floats(0.01, 0.99), min_size=4, max_size=4))
def test_a_temperature_changes_no_label_of_a_multi_label_model(temperature, thresholds):
    logits, before = drawn(1, 50)[0], np.array(thresholds, np.float32)
    after = MultiLabel("abcd", calibration.tempered(before, temperature), temperature=temperature)
    np.testing.assert_array_equal(after.activation(logits) >= after.thresholds, expit(logits) >= before)
    np.testing.assert_allclose(after.inverse_activation(after.activation(logits / 4)), logits / 4, atol=1e-6)
