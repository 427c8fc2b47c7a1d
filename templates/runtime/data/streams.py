"""Training on a stream that the script shares out among the ranks."""

import copy
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch.utils.data import IterableDataset

from parts.base.warning import warn_once
from runtime.core.names import State
from runtime.core.progress import Progress
from runtime.core.world import world
from runtime.data.cursor import END_OF_PASS, NOT_REPEATED, Cursor, start_of_pass
from runtime.data.fingerprints import require_same_stream
from runtime.data.workers import make_loader, start_loading
from runtime.slots import has, spec


def epoch_length(dataset: Any) -> int:
    if not isinstance(dataset, IterableDataset):
        return len(dataset)
    if not has.counts_epochs:
        return sys.maxsize
    else:
        if not hasattr(dataset, "__len__"):
            sys.exit("data.train is a stream without a length, so count in `iters`.")
        return sum(world.gather(len(dataset))) if has.splits_itself else len(dataset)


class StreamReader(Cursor):
    """Reads each global batch, and keeps this rank's share."""

    def __init__(self, dataset: Any, batch: int, start: State) -> None:
        super().__init__(dataset, batch)
        self.start, self.rank, self.ranks = start, world.rank, world.size

    def __getitem__(self, count: int) -> tuple[Any, Any]:
        is_exact, self.start = not self.start or self.go_to(self.start), {}
        samples: list[Any] = []
        while len(samples) < count:
            if (sample := self.read()) is not END_OF_PASS:
                samples.append(sample)
            elif not self.length:
                raise RuntimeError("data.train yields no samples.")
        # Pinning would rebuild a dict, and turn the tuples of a state into lists.
        note = SimpleNamespace(place=self.place_after(samples), is_exact=is_exact)
        if has.counts_epochs:
            note.length, samples = self.length, samples[: self.batch]
            share = -(-len(samples) // self.ranks)
            samples *= self.ranks  # It wraps round, so that no rank runs short.
        else:
            share = count // self.ranks
        return self.collate(samples[self.rank * share :][:share]), note


class Stream:
    """This rank's batches of an iterable dataset, from its `place` on."""

    def __init__(self, dataset: Any, progress: Progress, workers: int) -> None:
        if has.workers:
            if workers > 1:
                warn_once(
                    "One worker reads a stream, unless `data.split` is `dataset`."
                )
        if has.shuffle_set:
            if spec.shuffle:
                warn_once("`data.shuffle` has no effect on an iterable dataset.")
        self.place = start_of_pass(0)
        self.batches = self.read(dataset, progress, min(workers, 1))

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def sizes(self, now: Progress) -> Iterator[int]:
        """The samples to read for each batch to come."""
        while not now.finished:
            if has.counts_epochs:
                left = now.samples - now.sample
                now.advance()
                yield left if now.between_epochs else now.batch
            else:
                now.advance()
                yield now.batch

    def read(self, dataset: Any, progress: Progress, workers: int) -> Iterator[Any]:
        reader = StreamReader(dataset, progress.batch, self.place)
        loader = make_loader(reader, self.sizes(copy.copy(progress)), tuple, workers)
        if has.compares_streams:
            taken = 0
        for batch, note in start_loading(loader):
            self.place = note.place
            if not note.is_exact:
                warn_once(NOT_REPEATED)
            if has.counts_epochs:
                if note.length not in (0, progress.samples):
                    said = f"its length says {progress.samples}"
                    warn_once(f"data.train yields {note.length} samples; {said}.")
            if has.compares_streams:
                if (taken := taken + 1).bit_count() == 1:  # ever more rarely
                    require_same_stream(world.gather(self.place["check"]), "data.train")
            yield batch
