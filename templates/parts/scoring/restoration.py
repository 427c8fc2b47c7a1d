"""Scoring image-to-image models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def self_ensemble(restore: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """The mean output over the 8 flips and rotations, each undone again."""
    outputs = []
    for turns in range(4):
        turned = images.rot90(turns, (-2, -1))
        straight = restore(turned).clone()  # A CUDA graph would overwrite it.
        for output in (straight, restore(turned.flip(-1)).flip(-1)):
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
        """The axes of the result are frame, channel, row and column."""
        pixels = image.cpu().double() * (255 / self.data_range)
        pixels = pixels.reshape(-1, *(1, *image.shape)[-3:])
        if self.quantize:
            pixels = pixels.clamp(0, 255).round()
        if self.channel == "y" and pixels.shape[1] == 3:
            red, green, blue = pixels.split(1, dim=1)
            pixels = 16 + (65.481 * red + 128.553 * green + 24.966 * blue) / 255
        border = self.crop_border
        height, width = pixels.shape[-2:]
        if 2 * border >= min(height, width):
            raise ValueError(f"`eval.crop_border` leaves nothing of {image.shape}.")
        return pixels[..., border : height - border, border : width - border]

    def require_in_range(self, target: Tensor) -> None:
        """Clamping and rounding would spoil an image that has another range."""
        is_outside = (target / self.data_range - 0.5).abs().max() > 0.75
        is_dim = target.max() <= 1 < self.data_range / 100 and (target % 1).any()
        if self.quantize and (is_outside or is_dim):
            raise ValueError(
                f"A target runs from {target.min():g} to {target.max():g}. "
                "Set `eval.data_range`, or `eval.quantize: false`."
            )

    def pairs(self, predictions: Any, targets: Any) -> Iterator[tuple[Tensor, Tensor]]:
        for prediction, target in zip(predictions, targets, strict=True):
            if prediction.shape != target.shape:
                raise ValueError(
                    f"The output is {prediction.shape}, the target {target.shape}."
                )
            self.require_in_range(target)
            yield self.of(prediction), self.of(target)


def psnr(output: Tensor, target: Tensor) -> float:
    """At most 100 dB, so that one identical image does not make the mean infinite."""
    errors = (output - target).square().mean((1, 2, 3)) / 255**2
    return float(-10 * errors.clamp(min=1e-10).log10().mean())


def ssim(output: Tensor, target: Tensor) -> float:
    """With an 11 x 11 Gaussian window of sigma 1.5, wherever all of it fits."""
    if min(output.shape[-2:]) < 11:
        raise ValueError(
            f"SSIM needs 11 x 11 pixels, but has {list(output.shape[-2:])}."
        )
    window = (-torch.arange(-5, 6).double().square() / (2 * 1.5**2)).softmax(0)

    def blur(image: Tensor) -> Tensor:
        for axis in (-2, -1):  # `conv2d` is several times slower in float64.
            length = image.shape[axis] - 10
            total = image.narrow(axis, 0, length) * window[0]
            for shift in range(1, 11):
                total.add_(
                    image.narrow(axis, shift, length), alpha=float(window[shift])
                )
            image = total
        return image

    output_mean = blur(output)
    target_mean = blur(target)
    product = output_mean * target_mean
    squares = output_mean**2 + target_mean**2
    covariance = blur(output * target) - product
    variances = blur(output**2 + target**2) - squares
    c1 = (0.01 * 255) ** 2
    c2 = (0.03 * 255) ** 2
    luminance = (2 * product + c1) / (squares + c1)
    structure = (2 * covariance + c2) / (variances + c2)
    return float((luminance * structure).mean())
