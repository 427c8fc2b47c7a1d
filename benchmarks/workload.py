"""The model and data of every training benchmark. The model notes when it is called."""

import atexit
import json
import os
import resource
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

BLOCK = 100  # steps between two readings of the clock


class Samples(Dataset[tuple[Tensor, int]]):
    """Any number of samples in constant memory, so that only the loop's index grows."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.inputs, self.labels = torch.randn(1024, 64), [i % 10 for i in range(1024)]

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


class Stopwatch:
    """Writes its readings into the file that READINGS names, when the process ends."""

    def __init__(self) -> None:
        self.steps = 0
        self.readings: list[float] = []
        atexit.register(self.write)

    def step(self) -> None:
        if self.steps % BLOCK == 0:
            self.readings.append(time.time())
        self.steps += 1

    def write(self) -> None:
        if os.getenv("RANK", "0") == "0" and self.readings:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            Path(os.environ["READINGS"]).write_text(json.dumps([self.readings, peak]))
