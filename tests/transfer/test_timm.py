"""Real models of timm, from seeded weights. `make test-timm` has an environment with timm in it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import treadle
from tests.transfer.backbones import write_photos
from tests.transfer.test_backbones import assert_export_matches

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["convnext_atto", "efficientnet_b0", "deit_tiny_distilled_patch16_224"])
def test_a_model_of_timm_trains_reloads_and_exports(name, tmp_path):
    reference, folder = timm.create_model(name), tmp_path / name
    folder.mkdir()
    for _ in range(30):  # Warm up the batch norms: with their initial statistics, all features would vanish.
        with torch.no_grad():
            reference(torch.randn(2, 3, 224, 224))
    save_file(reference.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "num_classes": 1000, "pretrained_cfg": reference.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    photos = write_photos(tmp_path / "photos", 6)

    probe = treadle.train(photos, weights=folder, freeze_backbone=True, run_dir="probe", precision="32.32")
    assert probe.evaluate(split="train")["validation_accuracy"] > 0.8  # Random features need not generalise.
    pixels = np.random.default_rng(0).integers(0, 256, (2, 224, 224, 3), np.uint8)
    mean, std = (torch.tensor(reference.pretrained_cfg[key]) for key in ("mean", "std"))
    with torch.no_grad():
        tokens = reference.eval().forward_features(((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2))
        np.testing.assert_allclose(
            probe.embed(pixels), reference.forward_head(tokens, pre_logits=True), atol=1e-4, rtol=1e-4
        )

    treadle.train(photos, weights=folder, epochs=1, validation=False, run_dir="tuned")
    tuned = treadle.load("tuned")
    assert not np.allclose(tuned.embed(pixels), probe.embed(pixels), atol=1e-4)
    assert_export_matches(tuned, 224)
