"""Doubling the resolution of the photographs that come with scikit-image, in luma."""

from collections.abc import Sequence

import torch
from skimage import color, data, util
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.utils.data import Dataset

SCALE = 2


def read_luma(name: str) -> Tensor:
    """A photograph from 0 to 1, cut to a multiple of the scale."""
    image = util.img_as_float(getattr(data, name)())
    luma = color.rgb2ycbcr(image)[..., 0] / 255 if image.ndim == 3 else image
    height, width = (side - side % SCALE for side in luma.shape)
    return torch.tensor(luma[None, :height, :width], dtype=torch.float32)


def shrink(image: Tensor) -> Tensor:
    small = interpolate(
        image[None], scale_factor=1 / SCALE, mode="bicubic", antialias=True
    )
    return small[0].clamp(0, 1)


class Photographs(Dataset[tuple[Tensor, Tensor]]):
    """Whole photographs, each as (small, original)."""

    def __init__(self, names: Sequence[str]) -> None:
        self.pairs = [(shrink(image), image) for image in map(read_luma, names)]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.pairs[index]


class Patches(Photographs):
    """Random squares, flipped and turned, `size` pixels wide in the small image."""

    def __init__(self, names: Sequence[str], size: int, per_photograph: int) -> None:
        super().__init__(names)
        self.size = size
        self.per_photograph = per_photograph

    def __len__(self) -> int:
        return len(self.pairs) * self.per_photograph

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        small, large = self.pairs[index // self.per_photograph]
        for axis in (1, 2):
            start = int(torch.randint(small.shape[axis] - self.size + 1, ()))
            small = small.narrow(axis, start, self.size)
            large = large.narrow(axis, SCALE * start, SCALE * self.size)
        flips = [axis for axis in (1, 2) if torch.rand(()) < 0.5]
        small = small.flip(flips)
        large = large.flip(flips)
        return (small.mT, large.mT) if torch.rand(()) < 0.5 else (small, large)


class Bicubic(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return interpolate(images, scale_factor=SCALE, mode="bicubic")


class Upscaler(Bicubic):
    """Learns what bicubic interpolation misses. Untrained, it is that interpolation."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        last = nn.Conv2d(width, SCALE**2, 3, padding=1)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        self.detail = nn.Sequential(
            nn.Conv2d(1, width, 5, padding=2),
            nn.LeakyReLU(0.1),
            nn.Conv2d(width, width, 3, padding=1),
            nn.LeakyReLU(0.1),
            last,
            nn.PixelShuffle(SCALE),
        )

    def forward(self, images: Tensor) -> Tensor:
        detail: Tensor = self.detail(images - 0.5)
        return super().forward(images) + detail
