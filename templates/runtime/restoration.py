"""Scoring image-to-image models."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from runtime.errors import log


def self_ensemble(restore: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """The mean output over the 8 flips and rotations, each undone again."""
    outputs = []
    for turns in range(4):
        turned = images.rot90(turns, (-2, -1))
        for output in (restore(turned), restore(turned.flip(-1)).flip(-1)):
            outputs.append(output.rot90(-turns, (-2, -1)))
    return torch.stack(outputs).mean(0)


@dataclass
class Pixels:
    """Which pixels of an image are scored, on a scale from 0 to 255."""

    data_range: float
    crop_border: int
    channel: str
    quantize: bool

    def of(self, image: Tensor) -> Tensor:
        pixels = image[None] if image.dim() == 2 else image
        pixels = pixels.cpu().double() * (255 / self.data_range)
        if self.quantize:
            pixels = pixels.clamp(0, 255).round()
        if self.channel == "y" and pixels.shape[-3] == 3:
            red, green, blue = pixels.unbind(-3)
            pixels = 16 + (65.481 * red + 128.553 * green + 24.966 * blue) / 255
        border, (height, width) = self.crop_border, pixels.shape[-2:]
        pixels = pixels.reshape(-1, 1, height, width)
        return pixels[..., border : height - border, border : width - border]

    def pairs(self, predictions: Any, targets: Any) -> Iterator[tuple[Tensor, Tensor]]:
        for prediction, target in zip(predictions, targets, strict=True):
            if prediction.shape != target.shape:
                raise ValueError(
                    f"The output is {prediction.shape}, the target {target.shape}."
                )
            yield self.of(prediction), self.of(target)

    def log_convention(self) -> None:
        rounding = "clamped and rounded to 8 bits" if self.quantize else "not rounded"
        log.info(
            f"val images: mean of each image's score, range {self.data_range}, "
            f"channel {self.channel}, border {self.crop_border} cropped, {rounding}"
        )


def psnr(output: Tensor, target: Tensor) -> float:
    """At most 100 dB, so that one identical image does not make the mean infinite."""
    error = float((output - target).square().mean()) / 255**2
    return -10 * math.log10(max(error, 1e-10))


def ssim(output: Tensor, target: Tensor) -> float:
    """With an 11 x 11 Gaussian window of sigma 1.5, wherever all of it fits."""
    if min(output.shape[-2:]) < 11:
        raise ValueError(
            f"SSIM needs 11 x 11 pixels, but has {list(output.shape[-2:])}."
        )
    window = (-torch.arange(-5, 6).double().square() / (2 * 1.5**2)).softmax(0)

    def blur(image: Tensor) -> Tensor:
        return conv2d(conv2d(image, window.view(1, 1, 11, 1)), window.view(1, 1, 1, 11))

    product, squares = (
        blur(output) * blur(target),
        blur(output) ** 2 + blur(target) ** 2,
    )
    covariance = blur(output * target) - product
    variances = blur(output**2 + target**2) - squares
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(
        (
            (2 * product + c1)
            * (2 * covariance + c2)
            / ((squares + c1) * (variances + c2))
        ).mean()
    )
