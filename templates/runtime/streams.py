"""Training batches from an iterable dataset."""

import copy
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

from runtime.aliases import State
from runtime.errors import log
from runtime.loading import BatchReader, make_loader
from runtime.progress import Progress
from runtime.randomness import reseed
from runtime.world import world

ENDLESS = sys.maxsize  # the samples in an epoch of an iterable dataset


class StreamReader:
    """Reads an iterable dataset round and round, and keeps this rank's share."""

    def __init__(self, reader: BatchReader, seed: int, batch: int) -> None:
        self.dataset, self.collate = reader.dataset, reader.collate
        self.seed, self.batch = seed, batch
        self.rank, self.ranks = world.rank, world.size
        self.place: State = {"read": 0, "passes": 0, "pass_start": 0, "state": None}
        self.samples: Iterator[Any] | None = None

    def read(self) -> Any:
        place = self.place
        if self.samples is None:
            reseed(self.seed, "pass", place["passes"], gpu=False)
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(place["passes"])
            if place["state"] is not None:
                self.dataset.load_state_dict(place["state"])
            self.samples = iter(self.dataset)
        reseed(self.seed, "stream", place["read"], gpu=False)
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

    def __getitem__(self, start: int) -> tuple[Any, State]:
        if self.samples is None and self.place["state"] is None:
            # Without a saved state, the only way back is through this pass again.
            self.place["read"] = self.place["pass_start"]
            while self.place["read"] < start:
                self.read()
        samples = [self.read() for _ in range(self.batch)]
        if hasattr(self.dataset, "state_dict"):
            self.place["state"] = copy.deepcopy(self.dataset.state_dict())
        share = self.batch // self.ranks
        return self.collate(samples[self.rank * share :][:share]), dict(self.place)


class StreamBatches:
    """This rank's batches of an iterable dataset, from wherever `progress` stands."""

    waited = 0.0

    def __init__(
        self, reader: BatchReader, progress: Progress, seed: int, workers: int
    ) -> None:
        if workers > 1:
            log.warning(
                "One worker reads an iterable dataset, to keep its order fixed."
            )
        self.reader = StreamReader(reader, seed, progress.batch)
        self.progress, self.workers = progress, min(workers, 1)
        self.size = progress.batch // world.size
        self.place = self.reader.place
        self.loaded: Iterator[Any] | None = None

    def take(self) -> Any:
        started = time.perf_counter()
        if self.loaded is None:
            starts = itertools.count(self.progress.sample, self.progress.batch)
            self.loaded = make_loader(self.reader, starts, self.workers)()
        batch, self.place = next(self.loaded)
        self.waited += time.perf_counter() - started
        return batch

    def save(self) -> State:
        return {"stream": self.place}

    def restore(self, checkpoint: State) -> None:
        self.place.update(checkpoint.get("stream", {}))
