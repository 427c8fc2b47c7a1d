"""ResNet-50 and its data, from torch alone."""

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from benchmarks.stopwatch import Stopwatch


class SameImage(Dataset[tuple[Tensor, int]]):
    """Costs nothing to read, so that the loader does not set the pace."""

    def __init__(self, side: int) -> None:
        self.image = torch.randn(3, side, side)

    def __len__(self) -> int:
        return 1_281_167  # as ImageNet

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.image, index % 1000


def normed_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            normed_conv(inputs, width, 1),
            nn.ReLU(inplace=True),
            normed_conv(width, width, 3, stride),
            nn.ReLU(inplace=True),
            normed_conv(width, 4 * width, 1),
        )
        fits = inputs == 4 * width
        self.skip = nn.Identity() if fits else normed_conv(inputs, 4 * width, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu_(self.branch(features).add_(self.skip(features)))


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stem = [normed_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        self.layers = nn.Sequential(*stem)
        channels = 64
        for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for block in range(depth):
                stride = 2 if block == 0 and width > 64 else 1
                self.layers.append(Bottleneck(channels, width, stride))
                channels = 4 * width
        self.layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.layers.append(nn.Linear(channels, 1000))
        self.stopwatch = Stopwatch()

    def forward(self, images: Tensor) -> Tensor:
        self.stopwatch.step()
        scores: Tensor = self.layers(images)
        return scores
