"""Each rank's share of the training data."""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from parts.base.devices import to_device
from runtime.core.progress import Progress
from runtime.core.randomness import reseed
from runtime.core.stopping import stop
from runtime.core.world import world
from runtime.data.loading import load_samples
from runtime.data.ordering import sample_order
from runtime.data.workers import start_loading
from runtime.slots import args, has, spec


def share_of(order: Any, progress: Progress) -> Any:
    """This rank's indices for the next batch."""
    if has.wraps_round:
        first = progress.sample + world.rank * progress.share
        # The order wraps round, so that no rank's last batch is short.
        return order.take(
            np.arange(first, first + progress.share), mode="wrap"
        ).tolist()
    else:
        return order[progress.sample :][: progress.share].tolist()


@dataclass
class Jobs:
    """A seed and this rank's indices, for each batch to come."""

    progress: Progress
    if has.own_order:
        order: Any

    def __iter__(self) -> Iterator[Any]:
        now = copy.copy(self.progress)
        if has.loads_ahead:
            while not now.finished:
                yield from self.rest_of_epoch(now)
        else:
            yield from self.rest_of_epoch(now)

    def rest_of_epoch(self, now: Progress) -> Iterator[Any]:
        epoch = now.epoch
        order = self.order(epoch) if has.own_order else sample_order(now.samples, epoch)
        while now.epoch == epoch and not now.finished:
            seed = f"{args.seed} load {now.iteration} {world.rank}"
            if has.tells_epoch:
                yield seed, share_of(order, now), epoch
            else:
                yield seed, share_of(order, now)
            now.advance()


def train_batches(data: Any, epoch: int, progress: Progress) -> Iterator[Any]:
    """This rank's batches for the rest of the epoch, unless the run ends before."""
    asked = time.perf_counter()
    if has.loader:
        loaded = iter(data) if has.loads_ahead else start_loading(data)
    else:
        order = sample_order(progress.samples, epoch)
    while progress.epoch == epoch and not (progress.finished or stop.agreed):
        if has.loader:
            batch = next(loaded)
        else:
            seed = f"{args.seed} load {progress.iteration} {world.rank}"
            batch = spec.collate(load_samples(data, seed, share_of(order, progress)))
        progress.waited += time.perf_counter() - asked
        reseed(args.seed, progress.iteration, world.rank)  # So a resume draws alike.
        yield to_device(batch, world.device)
        asked = time.perf_counter()
