"""Smooth patterns under noise, drawn on the fly. Replace this with your own data."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

SIDE = 24


class NoisyWaves(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, size: int, noise: float, seed: int) -> None:
        self.size = size
        self.noise = noise
        self.seed = seed

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        random = torch.Generator().manual_seed(self.seed * 1_000_000 + index)
        across, down, phase = torch.randn(3, 3, 1, 1, generator=random)
        place = torch.linspace(-3, 3, SIDE)
        clean = 0.5 + 0.3 * torch.sin(across * place + down * place[:, None] + phase)
        return clean + self.noise * torch.randn(clean.shape, generator=random), clean
