"""A default run whose backbone is large enough for the kernels."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import treadle
from treadle.engine.compile import policy
from treadle.engine.compile.kernels import native
from treadle.vision.transfer import features

pytestmark = pytest.mark.skipif(not native.target_for(torch.float32), reason="this CPU has no kernels")


@pytest.fixture
def wide(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "wide")
    monkeypatch.setattr(features, "_MIN_TRACED_WEIGHTS", 0)
    monkeypatch.setattr("treadle.engine.hardware.fastest_precision", lambda _: "32.32")
    return tmp_path / "wide"


@pytest.fixture
def linear_calls(monkeypatch):
    """Counts the native linear layer's calls, by whether they are in int16."""
    found, call = Counter(), native.call

    def counting(target, name, *arguments):
        found.update([bool(arguments[0].int16)] if name == "linear" else [])
        call(target, name, *arguments)

    monkeypatch.setattr(native, "call", counting)
    return found


def test_only_auto_precision_uses_int16_and_the_model_is_that_of_untraced_features(
    wide, photos, linear_calls, monkeypatch
):
    def probabilities(name, **options):
        linear_calls.clear()
        model = treadle.train(photos, weights=wide, run_dir=name, freeze_backbone=True, resize_mode="crop", **options)
        return np.array([[*answer.probabilities.values()] for answer in model.predict(photos)]), set(linear_calls)

    quantised, kinds = probabilities("auto")
    assert kinds == {torch.int16 in native.dtypes_of(native.target_for(torch.float32))}
    traced, kinds = probabilities("float32", precision="32.32")
    assert kinds == {False}
    monkeypatch.setattr(features, "_MIN_TRACED_WEIGHTS", 10**9)
    plain, kinds = probabilities("plain")
    assert not kinds
    np.testing.assert_allclose(traced, plain, atol=1e-4)
    np.testing.assert_allclose(quantised, plain, atol=1e-2)


@pytest.mark.long
def test_cached_features_give_the_same_bits_and_traced_predictions_the_same_answers(
    wide, hard_photos, linear_calls, monkeypatch
):
    for name in ("fresh", "cached"):
        model = treadle.train(hard_photos, weights=wide, run_dir=name, epochs=1, resize_mode="crop")
    assert Path("fresh/model.safetensors").read_bytes() == Path("cached/model.safetensors").read_bytes()
    paths = sorted(hard_photos.glob("*/*")) * 7
    plain = model.embed(paths)
    linear_calls.clear()
    monkeypatch.setattr(policy, "_KERNELS_SAVE_PER_MULTIPLY", 1e-6)
    np.testing.assert_allclose(model.embed(paths), plain, atol=1e-4)
    assert set(linear_calls) == {False}
