"""Every score against scikit-learn's, the losses against their formulas, and the choice of thresholds."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as oracle

from treadle.vision.scoring import intervals, thresholds
from treadle.vision.scoring.class_weights import UNWEIGHTED, Balance
from treadle.vision.scoring.metrics import METRICS
from treadle.vision.scoring.multi_label import MultiLabel
from treadle.vision.scoring.regression import Regression, find_grades
from treadle.vision.scoring.single_label import SingleLabel
from treadle.vision.training import losses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
generators = st.integers(0, 2**32).map(np.random.default_rng)


def scored(task, outputs, labels):
    outputs = np.array(outputs, np.float32)
    scores = task.scores().add(outputs[:1], labels[:1]).add(outputs[1:], labels[1:])
    json.dumps([scores.summary(), scores.by_class()], allow_nan=False)
    return scores


def assert_scores(found, expected):
    np.testing.assert_allclose(*(np.array([x[key] for key in expected], float) for x in (found, expected)), atol=1e-6)


def assert_rows(scores, true, predicted, **options):
    columns = oracle.precision_recall_fscore_support(true, predicted, zero_division=np.nan, **options)
    for row, *expected in zip(scores.by_class(), *columns, strict=True):
        assert_scores(row, dict(zip(("precision", "recall", "f1", "samples"), expected, strict=True)))


@pytest.mark.parametrize(
    ("right", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (29, 29, (0.8830, 1))],
)
def test_wilson_intervals_match_newcombes_published_values(right, count, expected):
    """Statistics in Medicine 17 (1998), 857 to 872, for the score method."""
    assert intervals.wilson(right, count) == pytest.approx(expected, abs=5e-5)


def test_the_intervals_of_averages_cover_the_truth_95_times_in_100():
    generator, sizes, recalls = np.random.default_rng(0), np.array([10, 40, 200]), np.array([0.6, 0.8, 0.9])
    f1, covered = np.mean(2 * recalls / (1 + recalls)), []
    for correct in generator.binomial(sizes, recalls, (500, 3)):
        ends = intervals.of_mean_recall(correct, sizes), intervals.of_macro_f1(correct, sizes - correct)
        ends += (intervals.of_mean(generator.exponential(2, 200)),)
        covered.append([low < truth < high for (low, high), truth in zip(ends, (recalls.mean(), f1, 2), strict=True)])
    np.testing.assert_allclose(np.mean(covered, 0), 0.95, atol=0.03)


@settings(max_examples=12)
@given(generators, st.integers(2, 40))
def test_single_label_scores_are_scikit_learns(generator, count):
    labels, logits = generator.integers(0, 6, count), generator.normal(size=(count, 10)).astype(np.float32)
    scores, predicted, classes = scored(SingleLabel("abcdefghij"), logits, labels), logits.argmax(1), [*range(10)]
    constant = np.full(count, np.bincount(labels).argmax())
    expected = {
        "accuracy": oracle.accuracy_score(labels, predicted),
        "baseline_accuracy": oracle.accuracy_score(labels, constant),
        "balanced_accuracy": oracle.balanced_accuracy_score(labels, predicted),
        "baseline_balanced_accuracy": oracle.balanced_accuracy_score(labels, constant),
        "macro_f1": oracle.f1_score(labels, predicted, average="macro"),
        "top5_accuracy": oracle.top_k_accuracy_score(labels, logits, k=5, labels=classes),
        "loss": oracle.log_loss(labels, torch.tensor(logits).double().softmax(1), labels=classes),
    }
    assert_scores(scores.summary(), expected)
    assert_rows(scores, labels, predicted, labels=classes)


def test_top_5_is_only_for_many_classes():
    assert "top5_accuracy" not in scored(SingleLabel("abcdef"), np.eye(6), np.arange(6)).summary()


@settings(max_examples=12)
@given(generators, st.integers(2, 30))
def test_multi_label_scores_are_scikit_learns(generator, count):
    labels = (generator.random((count, 3)) < [0.5, 0.2, 0.03]).astype(np.uint8)
    labels[0, 0], logits = 1, generator.integers(-3, 3, (count, 3)) + labels  # Whole numbers, so that there are ties.
    cuts, probabilities = np.array([0.5, 0.2, 0.9], np.float32), 1 / (1 + np.exp(-logits))
    scores, predicted, used = scored(MultiLabel("abc", cuts), logits, labels), probabilities >= cuts, labels.any(0)
    precisions = [*map(oracle.average_precision_score, labels.T[used], probabilities.T[used])]
    expected = {
        "macro_f1": oracle.f1_score(labels, predicted, average="macro", zero_division=np.nan),
        "micro_f1": oracle.f1_score(labels, predicted, average="micro"),
        "baseline_macro_f1": oracle.f1_score(labels, np.tile(used, (count, 1)), average="macro", zero_division=np.nan),
        "average_precision": np.mean(precisions),
        "baseline_average_precision": np.mean([oracle.average_precision_score(y, 0 * y) for y in labels.T[used]]),
        "exact_match": oracle.accuracy_score(labels, predicted),
        "loss": 3 * oracle.log_loss(labels.ravel(), probabilities.ravel(), labels=[0, 1]),
    }
    assert_scores(scores.summary(), expected)
    assert_rows(scores, labels, predicted)
    assert [row["average_precision"] for row in scores.by_class() if row["samples"]] == pytest.approx(precisions)


def test_scores_without_any_label_are_undefined():
    scores = scored(MultiLabel("ab", np.full(2, 0.5)), -np.ones((3, 2)), np.zeros((3, 2), np.uint8))
    assert (scores.summary()["macro_f1"], scores.summary()["exact_match"], scores.warning()) == (None, 1, None)


@settings(max_examples=12)
@given(generators, st.integers(1, 30))
def test_regression_scores_are_scikit_learns(generator, count):
    labels = np.stack([generator.normal(100, 8, count), generator.random(count) < 0.1], 1)
    outputs = generator.integers(-8, 8, (count, 2)) / 4
    scores = scored(Regression("ab", (100, 0), (8, 1)), outputs, labels)
    functions = {"mae": oracle.mean_absolute_error, "rmse": oracle.root_mean_squared_error, "r2": oracle.r2_score}
    for prefix, predicted in {"": outputs * [8, 1] + [100, 0], "baseline_": 0 * labels + np.median(labels, 0)}.items():
        assert_scores(scores.summary(), {prefix + key: f(labels, predicted) for key, f in functions.items()})
        for row, *pair in zip(scores.by_class(), labels.T, predicted.T, strict=True):
            assert_scores(row, {prefix + key: f(*pair) for key, f in functions.items()})


def test_predictions_of_a_grade_move_towards_whole_numbers_and_keep_their_order():
    labels = np.array([[0, 0, 0, 30], [1, 1.5, 10, 31], [4, 4, 20, 32]])
    assert find_grades(labels).tolist() == [True, False, False, False]
    raw = torch.linspace(-2, 5, 200, dtype=torch.float64)
    grade, other = torch.tensor(Regression("ab", (0, 0), (1, 1), (True, False)).activation(np.c_[raw, raw]).T)
    assert torch.equal(other, raw)
    assert torch.equal(grade.round(), raw.round())
    assert (grade.diff() > 0).all()
    assert (grade - raw.round()).abs().mean() < 0.7 * (raw - raw.round()).abs().mean()


def test_a_lower_error_is_better():
    baseline = {"validation_mae": 2, "validation_mae_low": 1.8, "validation_mae_high": 2.2, "validation_loss": 1}
    records = [{"validation_mae": mae, "validation_loss": 2} for mae in (1.8, 1.95, 2.5)]
    assert [METRICS["mae"].beats(record, baseline) for record in records] == [True, False, False]
    assert max(records, key=METRICS["mae"].sort_key) is records[0]


def test_a_model_that_finds_a_rare_class_gets_no_warning_for_its_accuracy():
    labels = np.repeat([0, 1], [180, 20])
    finds, guesses = (np.eye(2)[predicted] for predicted in (labels | (np.arange(200) < 30), 0 * labels))
    assert scored(SingleLabel("ab"), finds, labels).warning() is None
    assert "always predicting 'a'" in scored(SingleLabel("ab"), guesses, labels).warning()


def test_a_mixed_image_has_the_loss_of_its_mixed_targets():
    outputs, first, second, share = torch.randn(5, 3), *torch.randint(2, (2, 5, 3), dtype=torch.uint8), torch.rand(5)
    blend, labels = share[:, None] * first + (1 - share[:, None]) * second, MultiLabel("abc", np.full(3, 0.5))
    expected = F.binary_cross_entropy(outputs.sigmoid(), 0.8 * blend + 0.1, reduction="none").sum(1)
    torch.testing.assert_close(
        losses.for_task(labels).of_batch(outputs, (first, second, share), 0.2, UNWEIGHTED), expected
    )
    numbers = losses.Huber(Regression("abc", (0,) * 3, (1,) * 3))
    assert numbers.of_batch(blend, (first.float(), second.float(), share), 0, UNWEIGHTED).max() < 1e-12


TASKS = SingleLabel("abc"), MultiLabel("abc", np.full(3, 0.5)), Regression("abc", (2, 0, 9), (1, 2, 3), (1, 0, 1))


@pytest.mark.parametrize("task", TASKS, ids=type)
def test_the_scores_in_numpy_are_the_training_loss_and_metrics_in_torch(task):
    generator, loss = np.random.default_rng(0), losses.for_task(task)
    labels = generator.integers(0, 2, 50 if isinstance(task, SingleLabel) else (50, 3))
    outputs = task.encode(labels + generator.normal(0, 0.3, (50, 3))) if labels.ndim > 1 else generator.random((50, 3))
    pair = torch.tensor(outputs), torch.tensor(task.encode(labels))
    expected = {"loss": loss.of_batch(*pair, 0, UNWEIGHTED)} | {key: f(*pair) for key, f in loss.metrics.items()}
    assert (*loss.metrics,) == task.training_metrics
    assert_scores(scored(task, outputs, labels).summary(), {key: x.double().mean() for key, x in expected.items()})


@pytest.mark.parametrize("task", TASKS, ids=type)
@given(generators, st.sampled_from([0.1, 3, 200]))
def test_the_inverse_activation_is_finite_and_gives_the_same_predictions(task, generator, spread):
    activated = task.activation(generator.normal(0, spread, (20, 3)).astype(np.float32))
    outputs = task.inverse_activation(activated)
    assert np.isfinite(outputs).all()
    np.testing.assert_allclose(task.activation(outputs), activated, rtol=2e-7, atol=1e-7)


def test_class_weights_are_torchs():
    outputs, weights, classes = torch.randn(6, 3), torch.tensor([0.5, 1, 4]), torch.arange(6) % 3
    balance, labels = Balance(tuple(weights.tolist())), torch.randint(2, (6, 3))
    expected = F.cross_entropy(outputs, classes, weights, reduction="none")
    torch.testing.assert_close(losses.CrossEntropy().of_batch(outputs, classes, 0, balance), expected)
    expected = F.binary_cross_entropy_with_logits(outputs, labels.float(), pos_weight=weights, reduction="none").sum(1)
    torch.testing.assert_close(losses.BinaryCrossEntropy().of_batch(outputs, labels, 0, balance), expected)


@given(generators, st.floats(-8, 8), st.floats(0.05, 3))
def test_thresholds_separate_labels_that_can_be_separated(generator, centre, spread):
    labels = generator.permutation(np.arange(30) < generator.integers(1, 29))[:, None].astype(np.uint8)
    logits = torch.tensor(centre + spread * (2.0 * labels - 1) * generator.uniform(0.1, 1, (30, 1))).float()
    np.testing.assert_array_equal(logits.sigmoid().numpy() >= thresholds.tune(logits.numpy(), labels), labels)


@pytest.mark.parametrize("miscalibration", [0, -2])
def test_thresholds_raise_the_f1_of_new_images(miscalibration):
    generator = np.random.default_rng(0)
    logits = generator.normal(-3.5, 2, (3300, 30))
    labels = (generator.logistic(size=logits.shape) < logits).astype(np.uint8)
    logits = torch.tensor(logits + miscalibration).float()
    tuned, half = (
        oracle.f1_score(labels[300:], logits[300:].sigmoid().numpy() >= cuts, average="macro")
        for cuts in (thresholds.tune(logits[:300].numpy(), labels[:300]), 0.5)
    )
    best = oracle.f1_score(labels[300:], logits[300:].numpy() - miscalibration >= np.log(0.24 / 0.76), average="macro")
    assert tuned > max(half + 0.05, best - 0.035)


def test_a_label_with_no_images_or_no_signal_keeps_the_usual_threshold():
    labels = np.stack([np.zeros(100), np.arange(100) % 10 == 9], 1).astype(np.uint8)
    assert thresholds.tune(-torch.linspace(2, 3, 100).expand(2, -1).T.numpy(), labels).tolist() == [0.5, 0.5]


def test_weights_let_a_sample_stand_for_its_dataset():
    logits, labels = (
        torch.linspace(3, -3, 40)[:, None],
        np.array([1] * 10 + [0, 0, 0] + [1] * 7 + [0] * 20, np.uint8)[:, None],
    )
    plain, weighted = (thresholds.tune(logits.numpy(), labels, np.where(labels[:, 0], 1.0, each)) for each in (1, 50))
    assert [np.count_nonzero(logits.sigmoid().numpy() >= cut) > 13 for cut in (weighted, plain)] == [False, True]
