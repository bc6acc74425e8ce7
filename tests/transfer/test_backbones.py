"""Backbones from transformers, compared with transformers' own outputs and with ONNX Runtime."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

import treadle
from tests.cli.commands import train
from tests.transfer.backbones import MAKERS, save_backbone, write_photos
from treadle.vision.data.loading.decode import Preprocessing
from treadle.vision.networks.input_format import InputFormat

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def assert_features_match(model, source, side, mean, std):
    pixels = np.random.default_rng(0).integers(0, 256, (3, side, side, 3), np.uint8)
    reference = transformers.AutoModel.from_pretrained(source)
    reference = getattr(reference, "vision_model", reference)
    with torch.no_grad():
        output = reference(
            ((torch.tensor(pixels) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2),
            output_hidden_states=True,
        )
        if reference.config.model_type.startswith(("dinov2", "vit", "deit")):
            patches = (side // reference.config.patch_size) ** 2
            blocks = [output.last_hidden_state, *map(reference.layernorm, output.hidden_states[-2:-5:-1])]
            expected = torch.cat([part for x in blocks for part in (x[:, 0], x[:, -patches:].mean(1))], 1)
        else:
            expected = output.pooler_output.flatten(1)
    np.testing.assert_allclose(model.embed(pixels), expected, atol=1e-4, rtol=0)


def assert_export_matches(model, side):
    pixels = np.random.default_rng(1).integers(0, 256, (5, side, side, 3), np.uint8)
    session = onnxruntime.InferenceSession(model.export("model.onnx"))
    expected = [list(answer.probabilities.values()) for answer in model.predict(pixels)]
    for count in (1, 5):
        np.testing.assert_allclose(
            session.run(None, {"images": np.float32(pixels[:count])})[0], expected[:count], atol=1e-4, rtol=0
        )
    np.testing.assert_allclose(treadle.load("model.onnx").embed(pixels), model.embed(pixels), atol=1e-3)


@pytest.mark.parametrize("kind", MAKERS)
def test_features_match_transformers(kind, photos, tmp_path):
    folder = save_backbone(tmp_path / kind, kind, max_shard_size="20KB")
    assert_features_match(treadle.train(photos, weights=folder, freeze_backbone=True), folder, 32, 0.5, 0.25)


@pytest.mark.long
@pytest.mark.parametrize("kind", MAKERS)
def test_a_fine_tuned_model_exports_without_the_folder_that_it_came_from(kind, photos, tmp_path):
    folder = save_backbone(tmp_path / kind, kind)
    treadle.train(photos, weights=folder, epochs=1, validation=False, run_dir="run")
    shutil.rmtree(folder)
    assert_export_matches(treadle.load("run"), 32)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "moments"),
    [
        ("facebook/dinov2-small", IMAGENET),
        ("google/vit-base-patch16-224", (0.5, 0.5)),
        ("microsoft/resnet-50", IMAGENET),
    ],
)
def test_models_of_the_hub_match_and_their_runs_work_offline(name, moments, tmp_path):
    try:
        model = treadle.train(write_photos(tmp_path / "data", 3), weights=name, run_dir="run", precision="32.32")
    except treadle.InputError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip("needs the Hugging Face Hub")
    assert_features_match(model, name, 224, *moments)
    assert_export_matches(model, 224)
    shutil.move("run", "copy")
    empty = str(tmp_path / "empty")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": empty, "XDG_CACHE_HOME": empty}
    for argv in (["predict", "copy", "data"], ["export", "copy", "--to", "copy.onnx"]):
        subprocess.run([sys.executable, "-m", "treadle", *argv], env=offline, check=True)


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("BitImageProcessorPil", {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}),
        ("ViTImageProcessorPil", {"size": 224, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}),
        ("ConvNextImageProcessorPil", {"size": 224, "crop_pct": 0.875}),
        ("ConvNextImageProcessorPil", {"size": 384, "crop_pct": 0.875}),
        ("DeiTImageProcessorPil", {"size": 256, "crop_size": 224}),
        ("CLIPImageProcessorPil", {"size": 224, "crop_size": 224}),
        ("ViTImageProcessorPil", {"do_normalize": False}),
    ],
)
def test_preprocessing_matches_the_models_image_processor(processor, settings):
    down, across = np.mgrid[:300, :450]
    waves = 127 + 100 * np.sin(down / 40) * np.cos(across / 50)
    image = np.stack([down * 0.8, across * 0.5, waves], 2).astype(np.uint8)
    reference = getattr(transformers, processor)(**settings)
    expected = reference(Image.fromarray(image), return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    for stored in (reference.to_dict(), reference.to_dict() | settings):  # Older files give sizes as ints.
        input_format = InputFormat.from_transformers(json.loads(json.dumps(stored)))
        resizing = input_format.interpolation, input_format.centre_crop, input_format.resize_mode
        pixels = Preprocessing((*input_format.size, 3), *resizing).apply(image)
        np.testing.assert_allclose((pixels / 255 - input_format.mean) / input_format.std, expected, atol=0.06)


@pytest.mark.parametrize(("mode", "ours"), [(None, "crop"), ("squash", "squash"), ("border", "pad")])
def test_timms_older_flat_configuration_is_read(mode, ours):
    from treadle.vision.networks.pretrained.weights import Pretrained

    config = {"architecture": "x", "input_size": [3, 160, 192], "crop_pct": 0.9, "mean": [0.5] * 3, "crop_mode": mode}
    input_format = Pretrained("x", {}, config, {}, None).input_format
    found = input_format.size, input_format.centre_crop, input_format.mean, input_format.resize_mode
    assert found == ((160, 192), 0.9, (0.5,) * 3, ours)


def edit(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: edit(folder, model_type="own", auto_map={"AutoModel": "code.Model"}), "runs no code"),
        (lambda folder: edit(folder, model_type="bert"), "not an image backbone"),
        (lambda folder: edit(folder, model_type="detr", num_queries=9), "not an image backbone"),
        (lambda folder: edit(folder, num_hidden_layers=7, out_features=None, out_indices=None), "no weights for"),
        (lambda folder: edit(folder, hidden_size=32), "cannot be built by transformers"),
        (lambda folder: next(folder.glob("model-*")).unlink(), "copy the whole folder"),
        (lambda folder: os.truncate(next(folder.glob("model-*")), 100), "is not a safetensors file"),
        (lambda folder: (folder / "model.safetensors.index.json").unlink(), "a pickle can run code"),
        (lambda folder: (folder / "preprocessor_config.json").write_text('{"size": []}x'), "is not a JSON object"),
        (lambda folder: (folder / "preprocessor_config.json").write_text('{"size": {"a": 1}}'), "cannot be understood"),
    ],
)
def test_a_folder_that_cannot_be_used_gets_one_line(spoil, cause, photos, tmp_path, capsys):
    spoil(folder := save_backbone(tmp_path / "model", max_shard_size="20KB"))
    capsys.readouterr()
    assert train(photos, "--weights", folder, "--run-dir", "run") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not Path("run").exists()
