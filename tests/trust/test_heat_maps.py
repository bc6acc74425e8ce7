"""Heat maps, against class activation maps worked out from the head's weights."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.transfer.backbones import MAKERS, SIDE
from treadle.vision.networks import heat_maps
from treadle.vision.networks.adapters import torch_model
from treadle.vision.networks.adapters.backbone_model import BackboneNetwork
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import LinearHead
from treadle.vision.networks.pretrained import backbones

CARD = ModelCard(
    model_name="test",
    class_names=tuple("abc"),
    input_shape=(SIDE, SIDE, 3),
    interpolation="bilinear",
    centre_crop=1,
    pixel_mean=(0.5,) * 3,
    pixel_std=(0.25,) * 3,
    standardise_images=False,
)
PIXELS = np.random.default_rng(0).integers(0, 256, (3, SIDE, SIDE, 3), np.uint8)


def scaled(evidence):
    above = (evidence - np.median(evidence, (1, 2), keepdims=True)).clip(0)
    return above / above.max((1, 2), keepdims=True)


def wrapped(*layers):
    torch_model.add_pixel_hook(module := nn.Sequential(*layers), CARD)
    return torch_model.TorchNetwork(module, CARD, str(len(layers) - 1), pretrained=False)


def pretrained(kind):
    model = MAKERS[kind]()
    backbone = backbones.build(kind, backbones.spec_of(model.config.to_dict()), model.state_dict(), has_head=True)
    network = BackboneNetwork(backbone, CARD, None)
    network.set_linear_head(LinearHead(*map(torch.randn_like, network.head)))
    network.freeze(0)
    return network


@pytest.mark.parametrize("outputs", [None, [2, 0, 1]])
def test_a_convolutional_network_gives_its_class_activation_map(outputs):
    body = nn.Sequential(nn.Conv2d(3, 5, 3, (4, 2)), nn.BatchNorm2d(5), nn.ReLU(inplace=True))
    network = wrapped(body, nn.AdaptiveAvgPool2d(1), nn.Conv2d(5, 5, 1), nn.Flatten(), head := nn.Linear(5, 3))
    found, x = heat_maps.compute(network, PIXELS, outputs), torch.tensor(PIXELS).float()
    with torch.no_grad():
        maps = network.module[2](body.eval()((x / 255 - 0.5).permute(0, 3, 1, 2) * 4))
        rows = (head.weight - head.weight.mean(0))[outputs or network.logits(x).argmax(1)]
    np.testing.assert_allclose(found, scaled(torch.einsum("bchw,bc->bhw", maps, rows).numpy()), atol=1e-4)
    assert head.weight.grad is None


def test_a_vision_transformer_gives_the_evidence_of_its_last_patch_tokens():
    network = pretrained("registers")
    with torch.no_grad():
        x = (torch.tensor(PIXELS) / 255 - 0.5).permute(0, 3, 1, 2) * 4
        patches, weight = network.backbone.model(x).last_hidden_state[:, -16:], network.head[0][:, 16:32]
        expected = scaled((patches @ (weight[1] - weight.mean(0))).view(3, 4, 4).numpy())
    np.testing.assert_allclose(heat_maps.compute(network, PIXELS, [1] * 3), expected, atol=1e-3)


@pytest.mark.parametrize(("kind", "side"), [("clip", 4), ("swin", 4), ("convnext", 4), ("resnet", 4)])
def test_other_backbones_give_a_map_of_their_last_grid(kind, side):
    """CLIP's head reads only the class token, so its map comes from inside the last block."""
    maps = heat_maps.compute(pretrained(kind), PIXELS)
    assert maps.shape == (3, side, side)
    assert (maps.max((1, 2)) == 1).all()


def test_a_network_without_positions_has_no_map():
    assert heat_maps.compute(wrapped(nn.Flatten(), nn.Linear(3 * SIDE**2, 3)), PIXELS) is None
