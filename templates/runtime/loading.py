"""Batches that depend on the seed and the position alone."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Generator
from torch.utils.data import DataLoader, IterableDataset

from runtime.errors import RunError
from runtime.progress import Progress
from runtime.randomness import reseed
from runtime.stopping import STOP_SIGNALS
from runtime.world import world

Collate = Callable[[list[Any]], Any]
Order = Callable[[int], Any]


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        raise RunError(
            "An iterable dataset can only be the one `data.train` of an `iters` run "
            "without `sampler`, `group_by` or an interval in epochs."
        )
    return len(dataset)


def sample_order(samples: int, shuffle: bool, seed: int, epoch: int) -> Any:
    if shuffle:
        return np.random.RandomState([seed, epoch]).permutation(samples)
    return np.arange(samples)


@dataclass
class BatchReader:
    """Turns (seed, epoch, indices) into the same batch in whichever process runs it."""

    dataset: Any
    collate: Collate

    def __getitem__(self, job: tuple[str, int, Sequence[int]]) -> Any:
        seed, _, indices = job
        reseed(seed, gpu=False)
        samples = []
        for index in indices:
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                source = f"sample {index} of {type(self.dataset).__name__}"
                raise RuntimeError(f"Cannot load {source}: {error!r}") from error
        return self.collate(samples)


def ignore_stop_signals(_worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def unchanged(batch: Any) -> Any:
    return batch


def make_loader(
    reader: Any, jobs: Any, workers: int, persistent: bool = False
) -> Callable[[], Iterator[Any]]:
    """A function that starts one pass over `jobs`."""
    if workers == 0 and world.device.type != "cuda":
        return partial(map, reader.__getitem__, jobs)
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=unchanged,
        pin_memory=world.device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=Generator(),
        persistent_workers=persistent and workers > 0,
    )

    def start() -> Iterator[Any]:
        # New workers inherit the block, which covers them until they ignore signals.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return start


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
        """Samples per rank in the batch at `start`; a short one wraps round."""
        return -(-min(self.progress.batch, self.progress.samples - start) // world.size)

    def __iter__(self) -> Iterator[tuple[str, int, list[int]]]:
        """The reader's jobs for the rest of this epoch."""
        now = self.progress
        epoch, iteration, first = now.epoch, now.iteration, now.sample
        order = np.resize(
            self.order(epoch), now.samples + world.size
        )  # It wraps round.
        for step in range(now.batches_from(first)):
            start = first + step * now.batch
            count = self.share(start)
            own = start + world.rank * count
            seed = f"{self.seed} load {iteration + step} {world.rank}"
            yield seed, epoch, order[own : own + count].tolist()

    def take(self) -> Any:
        started = time.perf_counter()
        if self.loaded is None or self.progress.sample == 0:
            self.loaded = self.start_epoch()
        batch = next(self.loaded)
        self.size = self.share(self.progress.sample)
        self.waited += time.perf_counter() - started
        return batch


def collate_lists(samples: list[Any]) -> Any:
    """One list per field, for samples whose sizes differ."""
    if isinstance(samples[0], dict):
        return {key: [sample[key] for sample in samples] for key in samples[0]}
    if isinstance(samples[0], (list, tuple)):
        return tuple(list(field) for field in zip(*samples, strict=True))
    return (samples,)
