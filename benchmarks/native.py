"""The benchmarked networks, written the way a PyTorch user would write them."""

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
