"""Scoring each sample of an iterable dataset once."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from parts.base.devices import to_device
from runtime.core.randomness import reseed
from runtime.core.stopping import stop
from runtime.core.world import world
from runtime.data.held_out import end_if_signalled
from runtime.data.reading import Reader
from runtime.data.workers import make_loader, start_loading
from runtime.features.streams.fingerprints import (
    fingerprint,
    require_distinct_parts,
    warn_of_other_streams,
)


class StreamRounds(IterableDataset[Any]):
    """Yields, for each round of the ranks: a size, a fingerprint and this rank's batch."""

    def __init__(
        self, reader: Reader, batch_size: int, seed: int, is_split: bool
    ) -> None:
        self.reader = reader
        self.batch_size = batch_size
        self.seed = seed
        self.is_split = is_split
        self.rank = world.rank  # A worker that is spawned does not know the world.
        self.ranks = world.size

    def sample_lists(self, seed: str) -> Iterator[list[Any]]:
        reseed(seed)
        samples = (sample for sample in self.reader.dataset if sample is not None)
        for number in itertools.count():
            reseed(seed, number)
            if self.reader.seed_dataset:
                self.reader.seed_dataset(self.reader.dataset, seed, number)
            batch = list(itertools.islice(samples, self.batch_size))
            if not batch:
                return
            yield batch

    def own_part(self) -> Iterator[Any]:
        info = get_worker_info()
        worker = info.id if info else 0
        for own in self.sample_lists(f"{self.seed} evaluate {self.rank} {worker}"):
            yield len(own), fingerprint(own), self.reader.collate(own)

    def share_of_whole(self) -> Iterator[Any]:
        lists = self.sample_lists(f"{self.seed} evaluate")
        while turn := list(itertools.islice(lists, self.ranks)):
            own = turn[self.rank] if self.rank < len(turn) else []
            batch = self.reader.collate(own) if own else None
            yield len(own), fingerprint(turn[0]), batch

    def __iter__(self) -> Iterator[Any]:
        return self.own_part() if self.is_split else self.share_of_whole()


@dataclass
class HeldOutStream:
    """Gives indices and their batch. The ranks meet at each, to number the samples."""

    reader: Reader
    batch_size: int
    seed: int
    workers: int
    persistent: bool = True
    in_lockstep: bool = False  # whether each rank must have a batch in each round
    is_trial: bool = False
    is_split: bool = False  # whether the dataset yields each worker its own part

    def __post_init__(self) -> None:
        self.dataset = self.reader.dataset
        self.samples = 0  # known once it has been scored
        if not self.is_split:
            self.workers = min(self.workers, 1)
        self.rounds = StreamRounds(
            self.reader, self.batch_size, self.seed, self.is_split
        )
        self.loader = make_loader(self.rounds, None, self.workers, self.persistent)

    def __len__(self) -> int:
        return 0  # Its batches are known as they come.

    def meetings(self) -> Iterator[tuple[Any, Any]]:
        """For each round, the sizes of all ranks' batches, and this rank's batch."""
        loaded = start_loading(self.loader) if self.workers else iter(self.rounds)
        firsts: list[list[int]] = []
        for number in itertools.count():
            size, check, batch = next(loaded, (0, [], None))
            reports = world.gather((size, check, stop.signalled))
            sizes, checks, signals = zip(*reports, strict=True)
            if not self.is_split:
                warn_of_other_streams(checks, "evaluation data")
            elif number < max(self.workers, 1):
                firsts += checks
                require_distinct_parts(firsts, "evaluation data")
            if any(signals) or not any(sizes) or (self.is_trial and number == 2):
                return
            yield sizes, batch

    def __iter__(self) -> Iterator[Any]:
        self.samples = 0
        for sizes, batch in self.meetings():
            size = sizes[world.rank]
            first = self.samples + sum(sizes[: world.rank])
            self.samples += sum(sizes)
            if self.in_lockstep and not all(sizes):
                batches = world.gather(batch)
                if not size:  # It has run dry, and keeps company with another's batch.
                    batch = batches[sizes.index(max(sizes))]
            if size or self.in_lockstep:
                reseed(self.seed, "predict", first)
                yield range(first, first + size), to_device(batch, world.device)
        end_if_signalled()
        if not self.samples:
            sys.exit("There is nothing to evaluate: the stream is empty.")
