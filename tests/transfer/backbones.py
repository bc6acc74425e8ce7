"""Small transformers models with seeded weights, saved in the Hub's layout, and images for them to learn."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

SIDE = 32
CLASSES = ("blue", "green", "red")
_VIT = {"hidden_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2, "image_size": SIDE, "patch_size": 8}
MAKERS = {
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**_VIT)),
    "registers": lambda: transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**_VIT)),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**_VIT, intermediate_size=32)),
    "deit": lambda: transformers.DeiTForImageClassificationWithTeacher(
        transformers.DeiTConfig(**_VIT, intermediate_size=32)
    ),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ),
    "convnext": lambda: transformers.ConvNextForImageClassification(
        transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    ),
    "swin": lambda: transformers.SwinForImageClassification(
        transformers.SwinConfig(image_size=SIDE, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4)
    ),
    "clip": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(
            vision_config=_VIT | {"intermediate_size": 32},
            text_config={"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
        )
    ),
}


def save_backbone(folder, kind="dinov2", side=SIDE, **options):
    torch.manual_seed(1)
    MAKERS[kind]().save_pretrained(folder, **options)
    preprocessor = {"size": {"shortest_edge": side + side // 8}, "crop_size": side, "resample": 3}
    preprocessor |= {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def write_photos(root, count=12, size=(40, 40), classes=CLASSES, signal=120, seed=0):
    """A class is a tint under noise. With little `signal`, a model makes mistakes."""
    for name in classes:
        (root / name).mkdir(parents=True)
        generator = np.random.default_rng([seed, *name.encode()])
        tint = np.array([name == colour for colour in ("red", "green", "blue")])
        for index in range(count):
            pixels = generator.integers(0, 60, (*size, 3)) + generator.integers(0, 70, 3) + signal * tint
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index:03}.png")
    return root
