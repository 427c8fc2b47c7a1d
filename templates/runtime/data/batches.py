"""Each rank's share of the training data."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime.core.devices import to_device
from runtime.core.progress import Progress
from runtime.core.randomness import reseed
from runtime.core.stopping import stop
from runtime.core.world import world
from runtime.data.loading import load_samples
from runtime.data.ordering import sample_order
from runtime.data.workers import start_loading
from runtime.slots import args, has, spec


@dataclass
class Jobs:
    """A seed and this rank's indices, for each batch in the rest of the epoch."""

    progress: Progress
    if has.own_order:
        order: Any

    def __iter__(self) -> Iterator[Any]:
        now = self.progress
        order = (
            self.order(now.epoch)
            if has.own_order
            else sample_order(now.samples, now.epoch)
        )
        if has.wraps_round:
            # It wraps round, so that no rank's last batch is short.
            order = np.resize(order, now.samples + world.size)
        if has.tells_epoch:
            epoch = now.epoch
        starts = range(now.sample, now.end if has.drop_last else now.samples, now.batch)
        for iteration, start in enumerate(starts, now.iteration):
            if has.wraps_round:
                share = math.ceil(min(now.batch, now.samples - start) / world.size)
                indices = order[start + world.rank * share :][:share].tolist()
            else:
                indices = order[start : start + now.batch].tolist()
            seed = f"{args.seed} load {iteration} {world.rank}"
            if has.tells_epoch:
                yield seed, indices, epoch
            else:
                yield seed, indices


def train_batches(data: Any, epoch: int, progress: Progress) -> Iterator[Any]:
    """This rank's batches for the rest of the epoch, unless the run ends before."""
    asked = time.perf_counter()
    if has.loader:
        loaded = start_loading(data)
    else:
        order = sample_order(progress.samples, epoch)
        if has.wraps_round:
            order = np.resize(order, len(order) + world.size)  # No rank runs short.
    while progress.epoch == epoch and not (progress.finished or stop.agreed):
        if has.loader:
            batch = next(loaded)
        else:
            first = (
                progress.sample + world.rank * progress.share
                if has.distributed
                else progress.sample
            )
            indices = order[first : first + progress.share].tolist()
            reseed(f"{args.seed} load {progress.iteration} {world.rank}")
            batch = spec.collate(
                load_samples(data, indices)
                if has.full
                else [data[index] for index in indices]
            )
        progress.waited += time.perf_counter() - asked
        reseed(args.seed, progress.iteration, world.rank)  # So a resume draws alike.
        yield to_device(batch, world.device)
        asked = time.perf_counter()
