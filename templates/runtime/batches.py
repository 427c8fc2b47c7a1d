"""Training batches, which depend on the seed and the position alone."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from runtime.errors import RunError
from runtime.loading import BatchReader, make_loader
from runtime.progress import Progress
from runtime.world import world

Order = Callable[[int], Any]


def sample_order(samples: int, shuffle: bool, seed: int, epoch: int) -> Any:
    if shuffle:
        return np.random.RandomState([seed, epoch]).permutation(samples)
    return np.arange(samples)


class Batches:
    """This rank's training batches, from wherever `progress` stands."""

    size = 0  # samples in the latest batch
    waited = 0.0  # seconds spent waiting for batches

    def __init__(
        self,
        reader: BatchReader,
        order: Order,
        progress: Progress,
        seed: int,
        workers: int,
        persistent: bool = True,
    ) -> None:
        if len(set(sizes := world.gather(progress.samples))) > 1:
            raise RunError(f"The ranks' data.train differ in length: {sizes}.")
        self.order, self.progress, self.seed = order, progress, seed
        self.start_epoch = make_loader(reader, self, workers, persistent)
        self.loaded: Iterator[Any] | None = None

    def share(self, start: int) -> int:
        """Samples per rank in the batch at `start`."""
        return -(-min(self.progress.batch, self.progress.samples - start) // world.size)

    def __iter__(self) -> Iterator[tuple[str, int, list[int]]]:
        """The reader's jobs for the rest of this epoch."""
        now = self.progress
        epoch, iteration, first = now.epoch, now.iteration, now.sample
        order = self.order(epoch)
        for step in range(now.batches_from(first)):
            start = first + step * now.batch
            count = self.share(start)
            own = start + world.rank * count
            indices = order[own : own + count]
            if len(indices) < count:  # The order wraps round, so that no rank is short.
                indices = order.take(range(own, own + count), mode="wrap")
            seed = f"{self.seed} load {iteration + step} {world.rank}"
            yield seed, epoch, indices.tolist()

    def take(self) -> Any:
        started = time.perf_counter()
        if self.loaded is None or self.progress.sample == 0:
            self.loaded = self.start_epoch()
        batch = next(self.loaded)
        self.size = self.share(self.progress.sample)
        self.waited += time.perf_counter() - started
        return batch
