"""A small U-Net: images in, a score per class and pixel out."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class SmallUNet(nn.Module):
    def __init__(self, num_classes: int, width: int = 12) -> None:
        super().__init__()
        self.fine = block(3, width)
        self.coarse = block(width, 2 * width, stride=2)
        self.joined = block(3 * width, width)
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        coarse = interpolate(self.coarse(fine), fine.shape[-2:])
        return self.head(self.joined(torch.cat([fine, coarse], 1)))
