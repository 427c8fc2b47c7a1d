"""Training on a stream that the script shares out among the ranks."""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from parts.base.warning import warn_once
from runtime.core.names import State
from runtime.core.progress import Progress, ceil_divide
from runtime.core.world import world
from runtime.data.reading import Reader
from runtime.data.workers import make_loader, start_loading
from runtime.features.streams.cursor import (
    END_OF_PASS,
    ENDLESS,
    NOT_REPEATED,
    Cursor,
    start_of_pass,
)
from runtime.features.streams.fingerprints import warn_of_other_streams


class StreamReader(Cursor):
    """Reads each global batch, and keeps this rank's share. A job is a count."""

    def __init__(self, reader: Reader, batch: int, seed: int, start: State) -> None:
        super().__init__(reader, batch, seed)
        self.start = start
        self.rank = world.rank  # A worker that is spawned does not know the world.
        self.ranks = world.size

    def __getitem__(self, count: int) -> tuple[Any, Any]:
        # Pinning would rebuild a dict, and turn the tuples of a state into lists.
        note = SimpleNamespace(is_exact=True)
        if self.start:
            note.is_exact = self.go_to(self.start)
            self.start = {}
        samples: list[Any] = []
        while len(samples) < count:
            sample = self.read()
            if sample is not END_OF_PASS:
                samples.append(sample)
            elif not self.length:
                raise RuntimeError("data.train yields no samples.")
        note.place = self.place_after(samples)
        note.length = self.length
        del samples[self.batch :]  # what `drop_last` drops
        share = ceil_divide(len(samples), self.ranks)
        # It wraps round, so that no rank runs short.
        places = range(self.rank * share, (self.rank + 1) * share)
        return self.collate([samples[place % len(samples)] for place in places]), note


class SharedStream:
    """This rank's batches of an iterable dataset, from its `place` on."""

    def __init__(
        self, reader: Reader, progress: Progress, seed: int, workers: int
    ) -> None:
        if workers > 1:
            warn_once("One worker reads a stream, unless `data.split` is `dataset`.")
        self.progress = progress
        self.place = start_of_pass(0)
        self.batches = self.read(reader, seed, min(workers, 1))

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def state_dict(self) -> State:
        return self.place

    def load_state_dict(self, place: State) -> None:
        self.place = place

    def counts(self, ahead: Progress) -> Iterator[int]:
        """The samples to read for each batch to come."""
        while not ahead.finished:
            left = ahead.samples - ahead.sample
            ahead.advance()
            yield left if ahead.between_epochs else ahead.batch

    def read(self, reader: Reader, seed: int, workers: int) -> Iterator[Any]:
        cursor = StreamReader(reader, self.progress.batch, seed, self.place)
        loader = make_loader(cursor, self.counts(copy.copy(self.progress)), workers)
        said = self.progress.samples
        for taken, (batch, note) in enumerate(start_loading(loader), 1):
            self.place = note.place
            if not note.is_exact:
                warn_once(NOT_REPEATED)
            if said != ENDLESS and note.length not in (0, said):
                found = f"data.train yields {note.length} samples"
                warn_once(f"{found}; its length says {said}.")
            if taken.bit_count() == 1:  # ever more rarely
                warn_of_other_streams(world.gather(self.place["check"]), "data.train")
            yield batch
