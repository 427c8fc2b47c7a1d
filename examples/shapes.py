"""Synthetic images of rectangles. The variants train on them, so they need no files."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d
from torch.utils.data import Dataset


class Shapes(Dataset[Any]):
    """One rectangle on noise, as (image, class). Its colour is its class."""

    classes = ("red", "green", "blue")

    def __init__(self, count: int, seed: int = 0, size: int = 16) -> None:
        self.count = count
        self.seed = seed
        self.size = size
        self.noise = 0.3

    def __len__(self) -> int:
        return self.count

    def draw(self, index: int, width: int) -> tuple[Tensor, list[int], int]:
        """An image, its rectangle's corners and its class."""
        generator = torch.Generator().manual_seed(self.seed * 1_000_000 + index)
        image = self.noise * torch.rand(3, self.size, width, generator=generator)
        half = self.size // 2
        label = index % len(self.classes)
        left, top = torch.randint(half, (2,), generator=generator).tolist()
        image[label, top : top + half, left : left + half] += 0.7
        return image, [left, top, left + half, top + half], label

    def __getitem__(self, index: int) -> Any:
        image, _, label = self.draw(index, self.size)
        return image, label


class FadingNoise(Shapes):
    """Drops its noise from an epoch on, as BEVFusion stops pasting objects."""

    def __init__(self, count: int, clean_from: int) -> None:
        super().__init__(count)
        self.clean_from = clean_from

    def set_epoch(self, epoch: int) -> None:
        self.noise = 0.3 if epoch < self.clean_from else 0.0


class Clips(Shapes):
    """Four frames of a drifting rectangle, as (channel, time, row, column)."""

    def __getitem__(self, index: int) -> Any:
        image, label = super().__getitem__(index)
        return torch.stack([image.roll(time, -1) for time in range(4)], 1), label


class Boxes(Shapes):
    """Images of two widths, with targets in torchvision's form."""

    def __init__(self, count: int, seed: int = 0) -> None:
        super().__init__(count, seed, size=32)
        self.flag = [index % 2 for index in range(count)]  # 1: wider than tall

    def __getitem__(self, index: int) -> Any:
        image, corners, label = self.draw(index, self.size + 8 * self.flag[index])
        boxes = torch.tensor([corners], dtype=torch.float32)
        labels = torch.tensor([label + 1])
        return image, {"boxes": boxes, "labels": labels, "image_id": index}


class Blurred(Shapes):
    """Images that are wider than tall, as (blurred, sharp)."""

    def __getitem__(self, index: int) -> Any:
        image, _, _ = self.draw(index, self.size + 8)
        return avg_pool2d(image, 3, stride=1, padding=1), image


class EveryOther:
    """A sampler: half of the dataset, in a new order at each pass."""

    def __init__(self, dataset: Shapes) -> None:
        self.indices = torch.arange(0, len(dataset), 2)

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices[torch.randperm(len(self))].tolist())


def collate_mirrored(samples: Sequence[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    """A batch of the images and their mirror images."""
    images = torch.stack([image for image, _ in samples])
    labels = torch.tensor([label for _, label in samples])
    return torch.cat([images, images.flip(-1)]), labels.repeat(2)
