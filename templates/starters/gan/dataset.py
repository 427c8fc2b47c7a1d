"""Tiny images of a bright spot, drawn on the fly. Replace this with your own data."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

SIDE = 8


class Spots(Dataset[Tensor]):
    def __init__(self, size: int, seed: int) -> None:
        random = torch.Generator().manual_seed(seed)
        x, y = 1 + (SIDE - 3) * torch.rand(2, size, 1, 1, 1, generator=random)
        place = torch.arange(SIDE)
        self.images = torch.exp(-((place - x) ** 2 + (place[:, None] - y) ** 2) / 4)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        return self.images[index]
