"""Made-up images and a small classifier, for checks that have only torch."""

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset


class NoisyColours(Dataset[tuple[Tensor, int]]):
    """The class of an image is its brightest channel. Each reading has new noise."""

    def __init__(self, size: int, side: int = 16) -> None:
        self.size = size
        self.side = side

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = torch.randn(3, self.side, self.side)
        image[index % 3] += 1
        return image, index % 3


class ProbeNet(nn.Module):
    """Its buffers tell in what precision it last ran, and whether it was compiled."""

    epsilon: Tensor
    compiled: Tensor

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3)
        self.norm = nn.BatchNorm2d(width)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(width, 3)
        self.register_buffer("epsilon", torch.zeros(()))
        self.register_buffer("compiled", torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        features = self.norm(self.conv(images)).relu().mean((2, 3))
        scores: Tensor = self.head(self.dropout(features))
        self.epsilon.fill_(torch.finfo(scores.dtype).eps)
        self.compiled.fill_(float(torch.compiler.is_compiling()))
        return scores
