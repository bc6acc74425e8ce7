"""The student's loss against its formula in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.vision.distillation.loss import DistillationLoss, soft_loss

TASKS = ["single-label", "multi-label", "regression"]


def formula(task, student, teacher, temperature):
    if task == "regression":
        error = abs(student - teacher)
        return np.where(error < 0.1, error**2 / 2, 0.1 * (error - 0.05)).sum(1)
    q, p = np.exp(student / temperature), np.exp(teacher / temperature)
    if task == "single-label":
        q, p = q / q.sum(1, keepdims=True), p / p.sum(1, keepdims=True)
        return temperature**2 * (p * np.log(p / q)).sum(1)
    q, p = q / (1 + q), p / (1 + p)
    return temperature**2 * (p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))).sum(1)


@pytest.mark.parametrize("task", TASKS)
@given(seed=st.integers(0, 999), temperature=st.floats(0.5, 10), weight=st.floats(0, 1), features=st.integers(0, 4))
def test_the_loss_is_the_weighted_sum_of_its_three_terms(task, seed, temperature, weight, features):
    generator = np.random.default_rng(seed)
    student, teacher = generator.normal(size=(2, 6, 3 + features))
    of_labels, is_labelled = generator.random(6), np.arange(6) % 3 > 0
    loss = DistillationLoss(task, 3, lambda outputs, labels: labels * outputs.sum(1), weight, temperature, 5)
    found = loss.per_image(torch.tensor(student), tuple(map(torch.tensor, (of_labels, is_labelled, teacher))))
    expected = (1 - weight) * is_labelled * of_labels * student[:, :3].sum(1)
    expected += weight * formula(task, student[:, :3], teacher[:, :3], temperature)
    if features:
        expected += (0.5 if task == "regression" else 5) * np.square(student - teacher)[:, 3:].mean(1)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("task", TASKS)
def test_a_certain_teacher_gives_a_finite_loss_that_is_zero_for_its_own_outputs(task):
    teacher = torch.tensor([[1e4, -1e4, 0]])
    assert soft_loss(task, teacher, teacher, 2) == 0
    assert 0 < soft_loss(task, -teacher, teacher, 2) < np.inf
