"""Training on a stream that yields each worker of each rank its own part."""

import itertools
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from parts.base.warning import warn_once
from runtime.core.names import State, log
from runtime.core.progress import Progress
from runtime.core.randomness import reseed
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
from runtime.features.streams.fingerprints import require_distinct_parts
from runtime.features.streams.hugging_face import require_one_shuffle


def split_among(dataset: Any, workers: int) -> list[int] | None:
    """The parts of a stream depend on the counts of ranks and workers."""
    return [world.size, workers] if isinstance(dataset, IterableDataset) else None


class PartReader(Cursor):
    """A job is the number of a pass. At its end, a worker hands over what is left."""

    def __init__(
        self, reader: Reader, batch: int, seed: int, starts: list[State]
    ) -> None:
        super().__init__(reader, batch, seed)
        self.starts = starts  # by worker
        self.rank = world.rank  # A worker that is spawned does not know the world.

    def seed_sample(self, number: int) -> None:
        if number % self.batch == 0:
            reseed(self.seed, self.at["passes"], number)
            self.seed_own_generators(self.at["passes"], number)

    def __getitem__(self, passes: int) -> tuple[Any, Any]:
        info = get_worker_info()
        # Pinning would rebuild a dict, and turn the tuples of a state into lists.
        note = SimpleNamespace(worker=info.id if info else 0, is_exact=True, rest=None)
        if passes < 0:  # It had its turn before the resume.
            return None, note
        if self.starts:
            self.seed = f"{self.seed} part {self.rank} {note.worker}"
            note.is_exact = self.go_to(self.starts[note.worker])
            self.starts = []
        samples: list[Any] = []
        while len(samples) < self.batch and self.at["passes"] == passes:
            sample = self.read()
            if sample is not END_OF_PASS:
                samples.append(sample)
        note.place = self.place_after(samples)
        note.length = self.length
        if len(samples) < self.batch:
            note.rest = samples
            return None, note
        return self.collate(samples), note


class SplitStream:
    """This rank's batches: from each worker in turn, and then from what they have left.

    A rank that runs dry begins its next pass, so no rank waits for another.
    """

    def __init__(
        self,
        reader: Reader,
        progress: Progress,
        seed: int,
        workers: int,
        drop_last: bool = False,
    ) -> None:
        require_one_shuffle(reader.dataset)
        self.reader = reader
        self.progress = progress
        self.seed = seed
        self.workers = workers
        self.drop_last = drop_last
        self.batch = progress.batch // world.size
        self.parts = max(workers, 1)
        self.firsts: dict[int, list[int]] = {}  # fingerprints, by worker
        self.asked = deque[int]()  # the jobs that are under way
        self.begin(0)
        self.batches = self.read()

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def begin(self, passes: int, starts: list[State] | None = None) -> None:
        starts = starts or [start_of_pass(passes)] * self.parts
        # `used` counts the batches that were made of the rests.
        self.place: State = {"passes": passes, "turn": 0, "used": 0, "workers": starts}
        self.wanted = passes

    def state_dict(self) -> list[State]:
        return world.gather(self.place)

    def load_state_dict(self, places: list[State]) -> None:
        if len(places) == world.size and len(places[0]["workers"]) == self.parts:
            self.place = places[world.rank]
            self.wanted = self.place["passes"]
        else:
            self.begin(max(place["passes"] for place in places) + 1)
            warn_once("data.train begins a new pass, since it is split in another way.")

    def jobs(self, turn: int) -> Iterator[int]:
        """The loader deals them out in turn, so a round has one for each worker."""
        # Hugging Face's workers share the epoch, and would each add to it.
        tells_epoch = self.workers > 0 and hasattr(self.reader.dataset, "set_epoch")
        told = None
        while True:
            wanted = self.wanted
            if tells_epoch and told != wanted:
                self.reader.dataset.set_epoch(wanted)
                told = wanted
            for worker in range(self.parts):
                self.asked.append(wanted if worker >= turn else -1)
                yield self.asked[-1]
            turn = 0

    def take(self, loaded: Iterator[Any]) -> tuple[int, Any, Any]:
        batch, note = next(loaded)
        if not note.is_exact:
            log.error(f"WARNING: on rank {world.rank}, {NOT_REPEATED}")
        return self.asked.popleft(), batch, note

    def check_length(self, length: int) -> None:
        found = f"On rank {world.rank}, data.train yields {length} samples"
        least = self.batch if self.drop_last else 1
        if length < least:
            raise RuntimeError(f"{found}: too few for a batch.")
        if self.progress.samples == ENDLESS or self.place["passes"]:
            return  # A later pass may deal shards of unequal sizes out again.
        said = len(self.reader.dataset)
        found += f", but its length, which is to be this rank's, says {said}."
        if world.size > 1 and length <= 0.6 * said:
            raise RuntimeError(found)
        if length != said:
            log.error(f"WARNING: {found}")

    def one_pass(self, loaded: Iterator[Any]) -> Iterator[Any]:
        dry: dict[int, Any] = {}  # the last note of each worker that has run dry
        while len(dry) < self.parts:
            job, batch, note = self.take(loaded)
            if job != self.place["passes"] or note.worker in dry:
                continue
            if note.worker not in self.firsts:
                self.firsts[note.worker] = note.place["check"]
                require_distinct_parts(self.firsts.values(), "data.train")
            if note.rest is None:
                self.place["workers"][note.worker] = note.place
                self.place["turn"] = (note.worker + 1) % self.parts
                yield batch
            else:
                dry[note.worker] = note
        notes = [dry[worker] for worker in sorted(dry)]
        self.check_length(sum(note.length for note in notes))
        self.wanted += 1
        while self.asked and self.asked[0] < self.wanted:
            self.take(loaded)  # That sets the workers off on the next pass.
        yield from self.last_batches([sample for note in notes for sample in note.rest])
        self.begin(self.wanted, [note.place for note in notes])

    def last_batches(self, rest: list[Any]) -> Iterator[Any]:
        for start in range(self.place["used"] * self.batch, len(rest), self.batch):
            samples = rest[start : start + self.batch]
            if len(samples) == self.batch or not self.drop_last:
                self.place["used"] += 1
                position = (world.rank, self.place["passes"], self.place["used"])
                reseed(self.seed, "rest", *position)
                yield self.reader.collate(samples)

    def read(self) -> Iterator[Any]:
        starts = list(self.place["workers"])
        cursor = PartReader(self.reader, self.batch, self.seed, starts)
        jobs = self.jobs(self.place["turn"])
        loaded = start_loading(make_loader(cursor, jobs, self.workers))
        batches = (batch for _ in itertools.count() for batch in self.one_pass(loaded))
        first = next(batches)
        firsts = world.gather(list(self.firsts.values()))
        require_distinct_parts(itertools.chain(*firsts), "data.train")
        yield first
        yield from batches
