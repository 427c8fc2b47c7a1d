"""A small segmenter with one logit for each pixel, and a loss of two terms."""

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits


def block(inputs: int, outputs: int, stride: int, dilation: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class Segmenter(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            block(3, width, stride=2),
            block(width, 2 * width, stride=2),
            block(2 * width, 2 * width, stride=1, dilation=2),
            block(2 * width, 2 * width, stride=1, dilation=4),
            nn.Conv2d(2 * width, 1, 1),
            nn.Upsample(scale_factor=4, mode="bilinear"),
        )


def dice_and_entropy(logits: Tensor, masks: Tensor) -> dict[str, Tensor]:
    logits = logits.squeeze(1)
    found = logits.sigmoid().flatten(1)
    true = masks.flatten(1)
    dice = (2 * (found * true).sum(1) + 1) / (found.sum(1) + true.sum(1) + 1)
    return {
        "loss_dice": 1 - dice.mean(),
        "loss_entropy": binary_cross_entropy_with_logits(logits, masks.float()),
    }
