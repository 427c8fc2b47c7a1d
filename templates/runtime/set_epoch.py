"""The `set_epoch` hook."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import get_worker_info

from runtime.loading import BatchReader
from runtime.randomness import reseed


def set_epoch(target: Any, epoch: int) -> None:
    """Tell a model or dataset the epoch, or else the datasets that it wraps."""
    if hasattr(target, "set_epoch"):
        target.set_epoch(epoch)
    elif hasattr(target, "dataset"):
        set_epoch(target.dataset, epoch)
    else:
        for dataset in getattr(target, "datasets", ()):
            set_epoch(dataset, epoch)


class EpochReader(BatchReader):
    """Also tells the epoch to a worker's own copy of the dataset."""

    epoch = -1

    def __getitem__(self, job: tuple[str, int, Sequence[int]]) -> Any:
        if job[1] != self.epoch and get_worker_info():
            self.epoch = job[1]
            reseed("set_epoch", self.epoch, gpu=False)
            set_epoch(self.dataset, self.epoch)
        return super().__getitem__(job)


def tell_epoch(epoch: int, *targets: Any) -> None:
    for target in targets:
        reseed("set_epoch", epoch)
        set_epoch(target, epoch)
