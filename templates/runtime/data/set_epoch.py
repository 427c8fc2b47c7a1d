"""The `set_epoch` hook."""

from typing import Any

from torch.utils.data import get_worker_info

from parts.datasets.epochs import set_epoch
from runtime.core.randomness import reseed
from runtime.data.workers import Reader


class EpochReader(Reader):
    """Also tells the epoch to a worker's own copy of the dataset."""

    epoch = -1

    def __getitem__(self, job: Any) -> Any:
        if job[2] != self.epoch and get_worker_info():
            self.epoch = job[2]
            reseed("set_epoch", self.epoch)
            set_epoch(self.dataset, self.epoch)
        return super().__getitem__(job[:2])


def tell_epoch(epoch: int, *targets: Any) -> None:
    for target in targets:
        reseed("set_epoch", epoch)
        set_epoch(target, epoch)
