"""Each rank's share of the training data."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from parts.base.devices import to_device
from parts.base.warning import warn_once
from runtime.core.progress import Progress
from runtime.core.randomness import reseed
from runtime.core.stopping import stop
from runtime.core.world import world
from runtime.data.reading import Reader
from runtime.data.workers import make_loader, start_loading


@dataclass
class Jobs:
    """A seed, this rank's indices and the epoch, for each batch to come."""

    progress: Progress
    order: Callable[[int], Any]  # of an epoch's samples
    seed: int
    spans_epochs: bool

    def __iter__(self) -> Iterator[Any]:
        ahead = copy.copy(self.progress)
        yield from self.rest_of_epoch(ahead)
        while self.spans_epochs and not ahead.finished:
            yield from self.rest_of_epoch(ahead)

    def rest_of_epoch(self, ahead: Progress) -> Iterator[Any]:
        epoch = ahead.epoch
        order = self.order(epoch)
        while ahead.epoch == epoch and not ahead.finished:
            first = ahead.sample + world.rank * ahead.share
            # The order wraps round, so that no rank's last batch is short.
            indices = order.take(np.arange(first, first + ahead.share), mode="wrap")
            seed = f"{self.seed} load {ahead.iteration} {world.rank}"
            yield seed, indices.tolist(), epoch
            ahead.advance()


class TrainLoader:
    """Iterating gives this rank's batches, from the position of `progress` on."""

    def __init__(
        self,
        reader: Reader,
        progress: Progress,
        order: Callable[[int], Any],
        seed: int,
        workers: int,
        persistent: bool = True,
        spans_epochs: bool = True,
    ) -> None:
        """With `spans_epochs`, workers load on through evaluations and saves."""
        self.jobs = Jobs(progress, order, seed, spans_epochs)
        self.loader = make_loader(reader, self.jobs, workers, persistent)
        self.loaded: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.loaded is None or not self.jobs.spans_epochs:
            self.loaded = start_loading(self.loader)
        return self.loaded

    def stand_in(self) -> Any:
        """For a batch that `collate` has emptied, the next in the order that it has not."""
        progress = self.jobs.progress
        order = np.roll(self.jobs.order(progress.epoch), -progress.sample)
        seed = f"{self.jobs.seed} stand in {progress.iteration} {world.rank}"
        for start in range(0, len(order), progress.share):
            indices = order[start : start + progress.share].tolist()
            batch = self.loader.dataset[seed, indices, progress.epoch]
            if batch is not None:
                warn_once("`data.collate` has emptied a batch. A later one stands in.")
                return batch
        return None


def train_batches(
    loader: Any, progress: Progress, seed: int, waits: list[float]
) -> Iterator[Any]:
    """The rest of the epoch, unless the run ends. `waits` gets each wait for a batch."""
    epoch = progress.epoch
    asked = time.perf_counter()
    loaded = iter(loader)
    while progress.epoch == epoch and not (progress.finished or stop.agreed):
        batch = next(loaded)
        if batch is None and isinstance(loader, TrainLoader):
            batch = loader.stand_in()
        if batch is None:
            raise ValueError("`data.collate` has left no sample to train on.")
        waits.append(time.perf_counter() - asked)
        reseed(seed, progress.iteration, world.rank)  # So a resume draws alike.
        yield to_device(batch, world.device)
        asked = time.perf_counter()
