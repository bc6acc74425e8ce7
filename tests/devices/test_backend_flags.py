"""float32 is float32 and cuDNN is deterministic while treadle computes, and the user's flags are as before after."""

import itertools

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.backends import cuda, cudnn, mkldnn

import treadle.keras
from treadle import Plan, Trainer
from treadle.engine.core import backend_flags

OPERATORS = cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
USER_SETTINGS = [
    lambda: None,
    lambda: torch.set_float32_matmul_precision("medium"),
    lambda: setattr(cuda.matmul, "allow_tf32", True),
    lambda: setattr(cuda.matmul, "fp32_precision", "tf32"),
    lambda: setattr(cudnn, "allow_tf32", False),
    lambda: setattr(cudnn, "benchmark", True),
    lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
    lambda: setattr(torch.backends, "fp32_precision", "tf32"),
]


def reset():
    torch.set_float32_matmul_precision("highest")
    for holder in (torch.backends, *OPERATORS):
        holder.fp32_precision = "none"
    cudnn.allow_tf32, cudnn.benchmark = True, False


@pytest.fixture(autouse=True)
def default_flags():
    yield
    reset()


def flags():
    older = []
    for read in (lambda: cudnn.allow_tf32, lambda: cuda.matmul.allow_tf32, torch.get_float32_matmul_precision):
        try:
            older.append(read())
        except RuntimeError:  # torch's two interfaces disagree.
            older.append(None)
    return [operator.fp32_precision for operator in OPERATORS], older, cudnn.deterministic, cudnn.benchmark


def is_exact():
    precisions, *others = flags()
    return set(precisions) <= {"none", "ieee"} and others == [[False, False, "highest"], True, False]


def test_any_settings_are_overridden_and_then_restored():
    for first, second in itertools.product(USER_SETTINGS, repeat=2):
        reset()
        first()
        second()
        before = flags()
        with backend_flags("32.32"):
            assert set(flags()[0]) <= {"none", "ieee"}
            assert is_exact() or None in before[1]
        assert flags() == before


def test_mixed_precision_is_deterministic_and_keeps_tf32():
    with backend_flags("bf16.32"):
        assert cudnn.deterministic
        assert cudnn.allow_tf32


def test_a_trainer_computes_in_float32_in_both_passes_and_in_inference():
    torch.set_float32_matmul_precision("medium")  # On a CPU with AMX, this rounds to bfloat16.
    before, seen, model, x = flags(), [], nn.Linear(64, 64), torch.randn(64, 64)
    model.register_forward_hook(lambda *_: seen.append(is_exact()))
    model.weight.register_hook(lambda _: seen.append(is_exact()))
    trainer = Trainer(
        model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1), Plan(64, compile="off"), device="cpu"
    )
    trainer.run([(x, x)])
    trainer.evaluate([(x, x)])
    expected = F.linear(x.double(), model.weight.double(), model.bias.double())
    torch.testing.assert_close(trainer.predict([x]), expected.float())
    assert len(seen) >= 4
    assert all(seen)
    assert flags() == before


def test_a_keras_model_with_its_own_step_computes_in_float32():
    class Custom(keras.Model):
        def call(self, x):
            return x

        def predict_step(self, data):
            seen.append(is_exact())
            return data

    seen = []
    treadle.keras.accelerate(Custom(), Plan(2)).predict(np.ones((2, 1)), verbose=0)
    assert seen == [True]
