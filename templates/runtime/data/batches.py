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
        progress, epoch = self.progress, self.progress.epoch
        order = (
            self.order(epoch)
            if has.own_order
            else sample_order(progress.samples, epoch)
        )
        starts = range(
            progress.sample,
            progress.end if has.drop_last else progress.samples,
            progress.batch,
        )
        for iteration, start in enumerate(starts, progress.iteration):
            if has.distributed:
                # The last batch wraps round, so that no rank is short.
                share = math.ceil(
                    min(progress.batch, progress.samples - start) / world.size
                )
                own = np.arange(share) + start + world.rank * share
                indices = order.take(own, mode="wrap").tolist()
            else:
                indices = order[start : start + progress.batch].tolist()
            seed = f"{args.seed} load {iteration} {world.rank}"
            yield (seed, indices, epoch) if has.tells_epoch else (seed, indices)


def train_batches(data: Any, epoch: int, progress: Progress) -> Iterator[Any]:
    """This rank's batches for the rest of the epoch, unless the run ends before."""
    asked = time.perf_counter()
    if has.loader:
        loaded = start_loading(data)
    else:
        order = sample_order(progress.samples, epoch)
    while progress.epoch == epoch and not (progress.finished or stop.agreed):
        if has.loader:
            batch = next(loaded)
        else:
            if has.distributed:
                own = (
                    np.arange(progress.share)
                    + progress.sample
                    + world.rank * progress.share
                )
                indices = order.take(
                    own, mode="wrap"
                ).tolist()  # so that no rank is short
            else:
                indices = order[progress.sample :][: progress.batch].tolist()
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
