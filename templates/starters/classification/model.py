"""A small classifier: images in, a score per class out."""

from torch import nn


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride=2, padding=1),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class SmallNet(nn.Sequential):
    def __init__(self, num_classes: int, width: int = 16) -> None:
        super().__init__(
            block(1, width),
            block(width, 2 * width),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(2 * width, num_classes),
        )
