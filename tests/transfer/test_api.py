"""`treadle.train` and `treadle.load`."""

import json
import signal
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import treadle
from tests.cli.commands import predictions, printed, train
from tests.transfer.backbones import CLASSES
from treadle.vision.reporting.progress import Display


@pytest.fixture
def model(backbone, photos):
    return treadle.train(photos, weights=backbone, run_dir="run")


def test_keywords_do_what_flags_do(backbone, photos):
    flags = {"epochs": 1, "lr": 1e-3, "flip": True, "pixel_mean": [0.4], "optimizer_params": {"beta_1": 0.8}}
    with ThreadPoolExecutor() as thread:  # Signal handlers can only be set in the main thread.
        thread.submit(treadle.train, photos, weights=backbone, run_dir="python", **flags).result()
    argv = "--epochs", 1, "--lr", 1e-3, "--flip", "--pixel-mean", 0.4, "--optimizer-params", "{beta_1: 0.8}"
    assert train(photos, "--weights", backbone, "--run-dir", "shell", *argv) == 0
    for name in ("config.yaml", "model.safetensors"):
        assert Path("python", name).read_bytes() == Path("shell", name).read_bytes()


def test_a_path_a_pil_image_and_an_array_give_the_command_lines_prediction(model, photos):
    path = photos / "red/003.png"
    (expected,) = predictions("run", path)
    with Image.open(path) as image:
        answers = model.predict([path, str(path), image, image.convert("RGBA"), np.asarray(image)])
        answers += [*model.predict(image), *model.predict(np.asarray(image)), *treadle.load("run").predict(path)]
    assert len(answers) == 8
    for answer in answers:
        assert (answer.label, answer.probabilities) == ("red", pytest.approx(expected["probabilities"], abs=1e-5))
    assert model.classes == CLASSES
    assert model.embed(photos / "red").shape == (12, 128)
    assert model.predict([]) == []


def test_evaluate_gives_the_scores_of_the_command_line(model, hard_photos):
    assert model.evaluate() == json.loads(printed("evaluate", "run", "--format", "json"))
    assert model.evaluate(hard_photos) == json.loads(
        printed("evaluate", "run", "--dataset-path", hard_photos, "--format", "json")
    )


@pytest.mark.parametrize("image", [np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), None, "missing.png"])
def test_what_is_not_an_image_is_refused(image, model):
    with pytest.raises(treadle.InputError, match=r"uint8 array of shape|missing.png cannot be read"):
        model.predict([image])


def test_an_unknown_keyword_gets_a_suggestion(photos):
    with pytest.raises(treadle.InputError, match="did you mean time-limit"):
        treadle.train(photos, time_limt="5m")


def test_an_interrupt_saves_and_raises(backbone, photos, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        patch.setattr(Display, "on_progress", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            treadle.train(photos, weights=backbone, run_dir="run", epochs=2)
    assert signal.getsignal(signal.SIGINT) is handler
    assert treadle.train(resume="run").classes == CLASSES


def test_a_notebook_gets_one_bar_that_is_updated(backbone, photos, monkeypatch):
    shown, updates = [], []
    handle = types.SimpleNamespace(update=lambda content, raw: updates.append(content["text/html"]))
    shell = types.SimpleNamespace(get_ipython=lambda: types.SimpleNamespace(kernel=None))
    monkeypatch.setitem(sys.modules, "IPython", shell)
    display = types.SimpleNamespace(display=lambda content, raw, display_id: shown.append(content) or handle)
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    treadle.train(photos, weights=backbone, epochs=1)
    assert len(shown) == 1
    assert any('epoch 1/1 <progress value="1" max="1">' in text for text in updates)
    assert updates[-1] == ""
