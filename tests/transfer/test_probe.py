"""The linear probe, compared with L-BFGS on the same objective, and its balanced samples and folds."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import huber
from sklearn.linear_model import LogisticRegression

from treadle.vision.data.splits.sampling import NO_FOLD, assign_folds, balanced_order
from treadle.vision.networks.network import LinearHead
from treadle.vision.scoring.class_weights import Balance
from treadle.vision.scoring.metrics import METRICS
from treadle.vision.scoring.multi_label import MultiLabel
from treadle.vision.scoring.regression import HUBER_DELTA, Regression
from treadle.vision.scoring.single_label import SingleLabel
from treadle.vision.transfer import linear_probe as probing
from treadle.vision.transfer.linear_probe import STRENGTHS, Hyperparameters, LinearProbe


def problem(count, width, classes=3, signal=1.0):
    labels = np.arange(count) % classes
    centres = torch.randn(classes, width) * signal / width**0.5
    return (centres[labels] + torch.randn(count, width)) * torch.logspace(-1, 1, width) + 5, labels


def lbfgs_solution(features, labels, weights, strength, rows, offsets=0):
    x, share = features.double(), torch.tensor(weights / weights.sum())
    centred = x - share @ x
    variances = share @ centred.square()
    x = centred / ((variances + 0.01 * variances.mean()) * x.shape[1]).sqrt()
    head = torch.nn.Linear(x.shape[1], labels.max() + 1).double()
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=1000, line_search_fn="strong_wolfe", tolerance_change=1e-14
    )

    def loss():
        optimizer.zero_grad()
        losses = F.cross_entropy(head(x) + offsets, torch.tensor(labels), reduction="none")
        value = losses[rows] @ share[rows] / share[rows].sum() + strength / 2 * head.weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return (head(x) + offsets).softmax(1).float().detach()


@pytest.mark.parametrize(("count", "width", "classes"), [(60, 100, 3), (120, 20, 2), (90, 30, 9)])
@pytest.mark.parametrize("values", [1 << 24, 200])
def test_heads_reach_the_optimum_with_weights_a_prior_and_any_micro_batch(count, width, classes, values, monkeypatch):
    monkeypatch.setattr(probing, "_VALUES_IN_MICRO_BATCH", values)
    features, labels = problem(count, width, classes)
    weights, held = 1.0 + labels, np.arange(count) >= count // 2
    prior = LinearHead(torch.randn(classes, width) * 0.01, torch.randn(classes))
    probe = LinearProbe(SingleLabel("abcdefghi"[:classes]), features, labels, weights, prior)
    whole, part = probe.fit(Hyperparameters(0, width, 1e-3), [held])
    expected = lbfgs_solution(features, labels, weights, 1e-3, slice(None), prior(features).double())
    torch.testing.assert_close(whole(features).softmax(1), expected, atol=5e-3, rtol=0)
    torch.testing.assert_close(
        part(features).softmax(1), lbfgs_solution(features, labels, weights, 1e-3, ~held), atol=5e-3, rtol=0
    )


def standardised(features, weights=None):
    x = features.double().numpy()
    centred = x - np.average(x, 0, weights)
    variances = np.average(centred**2, 0, weights)
    return centred / np.sqrt((variances + 0.01 * variances.mean()) * x.shape[1])


def test_class_weights_give_scikit_learns_head():
    features, labels = problem(90, 12)
    weights = np.array([0.2, 0.3, 2.5])
    probe = LinearProbe(SingleLabel("abc"), features, labels, np.ones(90), balance=Balance(tuple(weights)))
    (head,), x = probe.fit(Hyperparameters(0, 12, 1e-2)), standardised(features, weights[labels])
    oracle = LogisticRegression(C=1 / (1e-2 * 90), class_weight=dict(enumerate(weights)), tol=1e-8).fit(x, labels)
    np.testing.assert_allclose(head(features).softmax(1), oracle.predict_proba(x), atol=2e-3)


def test_offsets_of_the_log_frequencies_leave_the_head_no_preference():
    labels, balance = np.array([0, 0, 0, 1] * 5), Balance(offsets=(np.log(3), 0))
    probe = LinearProbe(SingleLabel("ab"), torch.ones(20, 4), labels, np.ones(20), balance=balance)
    assert probe.fit(Hyperparameters(0, 4, 1e-4))[0](torch.ones(1, 4)).softmax(1)[0, 0] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("weights", [(), (1.0, 20.0)])
def test_each_label_gets_its_own_logistic_regression(weights):
    features, classes = problem(120, 12, 6, signal=2)
    labels, x = np.stack([classes < 3, classes == 1], 1).astype(np.uint8), standardised(features)
    probe = LinearProbe(MultiLabel("ab", np.full(2, 0.5)), features, labels, np.ones(120), balance=Balance(weights))
    found = probe.fit(Hyperparameters(0, 12, 1e-2))[0](features).sigmoid()
    for column, weight in enumerate(weights or (1, 1)):
        oracle = LogisticRegression(C=1 / (1e-2 * 120), class_weight={1: weight}, tol=1e-8).fit(x, labels[:, column])
        np.testing.assert_allclose(found[:, column], oracle.predict_proba(x)[:, 1], atol=5e-3)


def test_a_regression_head_minimises_the_huber_loss():
    features, classes = problem(100, 8, signal=3)
    labels, x = (5000 + 100 * classes + np.arange(100) % 7)[:, None].astype(float), standardised(features)
    task = Regression("a", (labels.mean(),), (labels.std(),))
    (head,), target = (
        LinearProbe(task, features, labels, np.ones(100)).fit(Hyperparameters(0, 8, 1e-3)),
        task.encode(labels),
    )
    best = minimize(
        lambda w: huber(HUBER_DELTA, x @ w[1:] + w[0] - target[:, 0]).mean() + 5e-4 * w[1:] @ w[1:], np.zeros(9)
    ).x
    np.testing.assert_allclose(head(features)[:, 0], x @ best[1:] + best[0], atol=0.01)


def test_cross_validation_penalises_noise_most_and_leaves_out_features_that_add_nothing():
    folds, task = np.arange(150) % 5, SingleLabel("abc")
    noise, labels = problem(150, 40, signal=0)
    assert LinearProbe(task, noise, labels, np.ones(150)).choose(folds, [40], 1e9).strength == STRENGTHS[0]
    clear = problem(150, 8, signal=6)[0]
    first, last = (LinearProbe(task, torch.cat(x, 1), labels, np.ones(150)) for x in ([clear, noise], [noise, clear]))
    assert first.choose(folds, [8, 48], 1e9).width == 8
    assert first.choose(folds, [8], 1e9).strength < STRENGTHS[0]
    assert last.choose(folds, [8, 48], 1e9).width == 48


def test_constant_features_give_the_class_frequencies():
    labels = np.array([0, 0, 0, 1] * 5)
    (head,) = LinearProbe(SingleLabel("ab"), torch.ones(20, 4), labels, np.ones(20)).fit(Hyperparameters(0, 4, 1e-4))
    assert head(torch.ones(1, 4)).softmax(1)[0].tolist() == pytest.approx([0.75, 0.25], abs=0.01)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.integers(0, 9), st.integers(1, 60))
def test_any_prefix_of_the_order_is_balanced(strata, seed, length):
    strata = np.array(strata)
    order = balanced_order(strata, np.arange(len(strata), dtype=np.uint64), seed)
    assert sorted(order) == list(range(len(strata)))
    taken, there = (np.bincount(x, minlength=5) for x in (strata[order[:length]], strata))
    assert ((taken >= taken.max() - 1) | (taken == there)).all()


@given(st.lists(st.integers(0, 29), min_size=1, max_size=60), st.integers(2, 6), st.integers(0, 9))
def test_copies_share_a_fold_and_no_fold_takes_a_whole_class(contents, count, seed):
    contents = np.array(contents)
    strata, digests = contents % 4, contents.astype(np.uint64)
    folds = assign_folds(strata, digests, count, seed)
    assert all(len(set(folds[contents == content])) == 1 for content in contents)
    for fold in set(folds) - {NO_FOLD}:
        assert set(strata[folds != fold]) == set(strata)


@pytest.mark.parametrize(
    ("accuracy", "loss", "wins"), [(0.81, 0.4, True), (0.81, 0.6, False), (0.79, 0.4, False), (0.85, 0.6, True)]
)
def test_a_small_accuracy_gain_beats_the_baseline_only_with_a_lower_loss(accuracy, loss, wins):
    baseline = {"validation_accuracy": 0.8, "validation_loss": 0.5, "validation_samples": 100}
    baseline |= {"validation_accuracy_low": 0.711, "validation_accuracy_high": 0.867}
    assert METRICS["accuracy"].beats({"validation_accuracy": accuracy, "validation_loss": loss}, baseline) == wins
