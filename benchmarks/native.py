"""The benchmarked networks, written the way a PyTorch user would write them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv_bn(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    # TensorFlow's SAME padding of a strided 3x3 adds one pixel at the end only. The baseline pads both sides
    # inside the convolution, as torchvision does: the same arithmetic, and one copy fewer than treadle.
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, eps=1.001e-5))


class CifarBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv_bn(inputs, width, 3, stride), nn.ReLU(True), conv_bn(width, width, 3))
        self.added = width - inputs

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added)) if self.added else x
        return F.relu(self.body(x) + shortcut, inplace=True)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_bn(inputs, width, 1),
            nn.ReLU(True),
            conv_bn(width, width, 3, stride),
            nn.ReLU(True),
            conv_bn(width, 4 * width, 1),
        )
        self.shortcut = conv_bn(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x), inplace=True)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.body = nn.Sequential(conv_bn(inputs, width, 3, stride), nn.ReLU(True), conv_bn(width, width, 3))
        self.shortcut = conv_bn(inputs, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x), inplace=True)


def cifar_resnet8(channels: int = 3) -> nn.Module:
    return _cifar_resnet(1, channels)


def cifar_resnet20() -> nn.Module:
    return _cifar_resnet(3, 3)


def _cifar_resnet(depth: int, channels: int) -> nn.Module:
    layers: list[nn.Module] = [conv_bn(channels, 16, 3), nn.ReLU(True)]
    inputs = 16
    for width in (16, 32, 64):
        for _ in range(depth):
            layers.append(CifarBlock(inputs, width, width // inputs))
            inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def resnet18() -> nn.Module:
    layers: list[nn.Module] = [conv_bn(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for inputs, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [BasicBlock(inputs, width), BasicBlock(width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def resnet50() -> nn.Module:
    layers: list[nn.Module] = [conv_bn(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(depth):
            layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.reduce, self.expand = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.expand(F.silu(self.reduce(F.adaptive_avg_pool2d(x, 1)))).sigmoid()


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, size: int, stride: int) -> None:
        super().__init__()
        width = inputs * expansion
        self.body = nn.Sequential(
            *([conv_bn(inputs, width, 1), nn.SiLU(True)] if expansion > 1 else []),
            nn.Conv2d(width, width, size, stride, size // 2, groups=width, bias=False),
            nn.BatchNorm2d(width),
            nn.SiLU(True),
            SqueezeExcite(width, inputs // 4),
            conv_bn(width, outputs, 1),
        )
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + x if self.residual else self.body(x)


def efficientnet_b0() -> nn.Module:
    layers: list[nn.Module] = [conv_bn(3, 32, 3, 2), nn.SiLU(True)]
    inputs = 32
    # Each stage's expansion, kernel size, stride, width and depth, from table 1 of Tan and Le (2019).
    stages = (
        (1, 3, 1, 16, 1),
        (6, 3, 2, 24, 2),
        (6, 5, 2, 40, 2),
        (6, 3, 2, 80, 3),
        (6, 5, 1, 112, 3),
        (6, 5, 2, 192, 4),
    )
    for expansion, size, stride, width, depth in (*stages, (6, 3, 1, 320, 1)):
        for index in range(depth):
            layers.append(InvertedResidual(inputs, width, expansion, size, 1 if index else stride))
            inputs = width
    head = conv_bn(inputs, 1280, 1), nn.SiLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, *head)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.projection(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class VisionTransformer(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token, self.positions = (nn.Parameter(torch.randn(1, n, width) / 50) for n in (1, 197))
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1000))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.blocks(x + self.positions)[:, 0])


def vit_small() -> nn.Module:
    return VisionTransformer(384, 6, 12)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
