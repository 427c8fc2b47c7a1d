"""Noisy images of shapes, drawn on the fly. Replace this with your own data."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

SIDE = 24


class Shapes(Dataset[tuple[Tensor, int]]):
    classes = ("square", "ring", "cross")

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        random = torch.Generator().manual_seed(self.seed * 1_000_000 + index)
        x, y = torch.randint(7, SIDE - 7, (2,), generator=random)
        across = (torch.arange(SIDE) - x).abs()
        down = (torch.arange(SIDE)[:, None] - y).abs()
        inside = torch.maximum(across, down) <= 5
        shapes = (
            inside,
            (torch.sqrt(across**2 + down**2) - 5).abs() < 1,
            inside & (torch.minimum(across, down) <= 1),
        )
        label = index % len(shapes)
        noise = 0.3 * torch.randn(1, SIDE, SIDE, generator=random)
        return shapes[label] + noise, label
