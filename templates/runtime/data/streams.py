"""Training batches from an iterable dataset."""

import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from runtime.core.names import State, log, warn_once
from runtime.core.progress import Progress
from runtime.core.randomness import reseed
from runtime.core.world import world
from runtime.data.workers import make_loader, start_loading
from runtime.slots import args, has, spec

ENDLESS = sys.maxsize  # the samples in an epoch of an iterable dataset


class StreamReader:
    """Reads an iterable dataset round and round, and keeps this rank's share."""

    def __init__(self, dataset: Any, batch: int) -> None:
        # A worker that is spawned knows neither the flags nor the world.
        self.dataset, self.collate_samples = dataset, spec.collate
        self.seed, self.batch = args.seed, batch
        self.rank, self.ranks = world.rank, world.size
        self.place: State = {"read": 0, "passes": 0, "pass_start": 0, "state": None}
        self.samples: Iterator[Any] | None = None

    def read(self) -> Any:
        place = self.place
        if self.samples is None:
            reseed(self.seed, "pass", place["passes"])
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(place["passes"])
            if place["state"] is not None:
                self.dataset.load_state_dict(place["state"])
            self.samples = iter(self.dataset)
        reseed(self.seed, "stream", place["read"])
        try:
            sample = next(self.samples)
        except StopIteration:
            if place["read"] == place["pass_start"]:
                raise RuntimeError("data.train yields no samples.") from None
            self.samples = None
            place.update(
                passes=place["passes"] + 1, pass_start=place["read"], state=None
            )
            return self.read()
        except Exception as error:
            source = f"sample {place['read'] - place['pass_start']} of data.train"
            raise RuntimeError(f"Cannot load {source}: {error!r}") from error
        place["read"] += 1
        return sample

    def __getitem__(self, start: int) -> list[Any]:
        if self.samples is None and self.place["state"] is None:
            # Without a saved state, the only way back is through this pass again.
            self.place["read"] = self.place["pass_start"]
            while self.place["read"] < start:
                self.read()
        samples = [self.read() for _ in range(self.batch)]
        if hasattr(self.dataset, "state_dict"):
            self.place["state"] = copy.deepcopy(self.dataset.state_dict())
        share = self.batch // self.ranks
        return samples[self.rank * share :][:share]

    def collate(self, samples: list[Any]) -> tuple[Any, State]:
        return self.collate_samples(samples), dict(self.place)


class Stream:
    """This rank's batches of an iterable dataset, from wherever `progress` stands."""

    def __init__(self, dataset: Any, progress: Progress, workers: int) -> None:
        if workers > 1:
            log.warning(
                "One worker reads an iterable dataset, to keep its order fixed."
            )
        if has.shuffle_set:
            if spec.shuffle:
                warn_once("`data.shuffle` has no effect on an iterable dataset.")
        self.reader = StreamReader(dataset, progress.batch)
        self.progress, self.workers = progress, min(workers, 1)
        self.place = self.reader.place  # after the latest batch

    def __iter__(self) -> Iterator[Any]:
        starts = itertools.count(self.progress.sample, self.progress.batch)
        loaded = start_loading(
            make_loader(self.reader, starts, self.reader.collate, self.workers)
        )
        while True:
            batch, self.place = next(loaded)
            yield batch


def epoch_length(dataset: Any) -> int:
    return ENDLESS if isinstance(dataset, IterableDataset) else len(dataset)
