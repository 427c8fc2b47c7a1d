"""Coloured rectangles, drawn on the fly. Replace this with your own data."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

SIDE = 48


class Rectangles(Dataset[tuple[Tensor, dict[str, Any]]]):
    classes = ("red", "green")  # the names of labels 1 and 2

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Any]]:
        random = torch.Generator().manual_seed(self.seed * 1_000_000 + index)
        image = 0.3 * torch.rand(3, SIDE, SIDE, generator=random)
        corners = torch.randint(SIDE - 16, (2, 2), generator=random)
        sizes = torch.randint(8, 17, (2, 2), generator=random)
        boxes = torch.cat([corners, corners + sizes], dim=1)
        for channel, (left, top, right, bottom) in enumerate(boxes.tolist()):
            image[channel, top:bottom, left:right] += 0.7
        labels = torch.tensor([1, 2])
        return image, {"boxes": boxes.float(), "labels": labels, "image_id": index}
