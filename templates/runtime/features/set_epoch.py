"""Telling the epoch"""

from typing import Any

from torch.utils.data import get_worker_info

from parts.datasets.epochs import set_epoch
from runtime.core.randomness import reseed
from runtime.data.reading import Reader


def tell_epoch(epoch: int, *targets: Any) -> None:
    for target in targets:
        reseed("set_epoch", epoch)
        set_epoch(target, epoch)


class EpochReader(Reader):
    """Also tells the epoch to a worker's own copy of the dataset."""

    epoch = -1

    def __getitem__(self, job: Any) -> Any:
        _seed, _indices, epoch = job
        if epoch != self.epoch and get_worker_info():
            self.epoch = epoch
            tell_epoch(epoch, self.dataset)
        return super().__getitem__(job)
