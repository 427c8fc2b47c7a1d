"""A small MLP, on which the cost of a loop shows most, and its data."""

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from benchmarks.stopwatch import Stopwatch

BATCH = 32


class Samples(Dataset[tuple[Tensor, int]]):
    """Any number of samples in constant memory, so that only the loop's index grows."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.inputs = torch.randn(1024, 64)
        self.labels = [i % 10 for i in range(1024)]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[index % 1024], self.labels[index % 1024]


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        )
        self.stopwatch = Stopwatch()

    def forward(self, inputs: Tensor) -> Tensor:
        self.stopwatch.step()
        return self.layers(inputs)


class IdleHook:
    def after_train_iter(self, runner: object) -> None:
        pass
