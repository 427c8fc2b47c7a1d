"""The models and the data of `benchmarks.pipelines`. A model times the loop that runs it."""

import atexit
import multiprocessing
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from benchmarks.stopwatch import peak_mib

if method := os.getenv("START_METHOD"):
    multiprocessing.set_start_method(method, force=True)


class Timed(nn.Module):
    """At the exit it reports the time from its first pass to its last, and the memory."""

    def __init__(self, work: str) -> None:
        super().__init__()
        self.wait = 0.012 if work == "short" else 0
        self.layers: nn.Module = nn.Linear(64, 1000 if work == "test" else 10)
        if work == "bccd":
            self.layers = nn.Sequential(
                nn.Conv2d(3, 16, 3, 2),
                nn.ReLU(),
                nn.Conv2d(16, 32, 3, 2),
                nn.ReLU(),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
                nn.Linear(32, 10),
            )
        self.first = self.last = 0.0
        atexit.register(self.report)

    def forward(self, inputs: Tensor) -> Tensor:
        self.first = self.first or time.perf_counter()
        time.sleep(self.wait)  # as a host waits for its GPU
        outputs = self.layers(inputs)
        self.last = time.perf_counter()
        return outputs

    def report(self) -> None:
        if self.first and os.getenv("RANK", "0") == "0":
            Path("report").write_text(f"{self.last - self.first} {peak_mib()}")


class Waiting(Dataset[tuple[Tensor, int]]):
    def __init__(self, size: int, wait: float = 0.001) -> None:
        self.size = size
        self.wait = wait

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        time.sleep(self.wait)
        return torch.full((64,), index / self.size), index % 10


class WaitingStream(IterableDataset[tuple[Tensor, int]]):
    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        samples = Waiting(10**6)
        worker = get_worker_info()
        own = range(len(samples))[int(os.getenv("RANK", "0")) :]
        own = own[:: int(os.getenv("WORLD_SIZE", "1"))]
        if worker:
            own = own[worker.id :: worker.num_workers]
        return (samples[index] for index in own)


class Jpegs(Dataset[tuple[Tensor, int]]):
    def __init__(self, split: str) -> None:
        from torchvision.transforms import v2

        root = Path(os.environ["BCCD"])
        names = (root / f"ImageSets/Main/{split}.txt").read_text().split()
        self.paths = [root / f"JPEGImages/{name}.jpg" for name in names]
        augment = [v2.RandomResizedCrop(128), v2.RandomHorizontalFlip()]
        augment += [v2.ColorJitter(0.3, 0.3, 0.3)]
        sized = augment if split == "train" else [v2.Resize((128, 128))]
        self.transform = v2.Compose([*sized, v2.PILToTensor()])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        from PIL import Image

        with Image.open(self.paths[index]) as image:
            return self.transform(image.convert("RGB")) / 255, index % 10


def dataset(work: str, split: str) -> Any:
    return Jpegs(split) if work == "bccd" else Waiting(384 if split == "train" else 128)
