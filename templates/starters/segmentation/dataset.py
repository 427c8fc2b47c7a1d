"""A disc and a square in noise, drawn on the fly. Replace this with your own data."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

SIDE = 32


class Scenes(Dataset[tuple[Tensor, Tensor]]):
    classes = ("background", "disc", "square")

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        random = torch.Generator().manual_seed(index)
        disc, square = torch.randint(6, SIDE - 6, (2, 2), generator=random)
        places = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
        mask = torch.zeros(SIDE * SIDE, dtype=torch.long)
        mask[(places - disc).square().sum(1) <= 36] = 1
        mask[(places - square).abs().amax(1) <= 4] = 2
        mask = mask.view(SIDE, SIDE)
        colours = torch.eye(3)[mask].permute(2, 0, 1)
        return colours + 0.7 * torch.randn(3, SIDE, SIDE, generator=random), mask
