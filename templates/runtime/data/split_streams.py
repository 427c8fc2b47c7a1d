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
from runtime.data.cursor import END_OF_PASS, NOT_REPEATED, Cursor, start_of_pass
from runtime.data.fingerprints import require_distinct_parts
from runtime.data.workers import make_loader, start_loading
from runtime.slots import args, has, spec


def split_among(dataset: Any, workers: int) -> list[int] | None:
    """The parts of a stream depend on the counts of ranks and workers."""
    return [world.size, workers] if isinstance(dataset, IterableDataset) else None


class PartReader(Cursor):
    """A job is the number of a pass. At its end, a worker hands over what is left."""

    def __init__(self, dataset: Any, batch: int, starts: list[State]) -> None:
        super().__init__(dataset, batch)
        self.starts, self.rank = starts, world.rank

    def __getitem__(self, passes: int) -> tuple[Any, Any]:
        worker = info.id if (info := get_worker_info()) else 0
        # Pinning would rebuild a dict, and turn the tuples of a state into lists.
        note = SimpleNamespace(worker=worker, is_exact=True, rest=None)
        if passes < 0:  # It had its turn before the resume.
            return None, note
        if self.starts:
            self.seed = f"{self.seed} part {self.rank} {worker}"
            note.is_exact, self.starts = self.go_to(self.starts[worker]), []
        samples: list[Any] = []
        while len(samples) < self.batch and self.at["passes"] == passes:
            if (sample := self.read()) is not END_OF_PASS:
                samples.append(sample)
        note.place, note.length = self.place_after(samples), self.length
        if len(samples) < self.batch:
            note.rest = samples
            return None, note
        return self.collate(samples), note


class SplitStream:
    """This rank's batches: from each worker in turn, and then from what they have left.

    A rank that runs dry begins its next pass, so no rank waits for another.
    """

    def __init__(self, dataset: Any, progress: Progress, workers: int) -> None:
        if has.shuffle_set:
            if spec.shuffle:
                warn_once("`data.shuffle` has no effect on an iterable dataset.")
        self.dataset, self.progress, self.workers = dataset, progress, workers
        self.batch, self.readers = progress.batch // world.size, max(workers, 1)
        self.firsts: dict[int, list[int]] = {}  # fingerprints, by worker
        self.asked = deque[int]()  # the jobs that are under way
        self.begin(0)
        self.batches = self.read()

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def begin(self, passes: int, starts: list[State] | None = None) -> None:
        starts = starts or [start_of_pass(passes)] * self.readers
        # `used` counts the batches that were made of the rests.
        self.place: State = {"passes": passes, "turn": 0, "used": 0, "workers": starts}
        self.wanted = passes

    def restore(self, places: list[State], is_same_split: bool) -> None:
        if places and is_same_split:
            self.place = places[world.rank]
            self.wanted = self.place["passes"]
        elif places:
            self.begin(max(place["passes"] for place in places) + 1)
            warn_once("data.train begins a new pass, since it is split in another way.")

    def jobs(self, turn: int) -> Iterator[int]:
        """The loader deals them out in turn, so a round has one for each worker."""
        told = None
        while True:
            if (
                self.workers
                and told != self.wanted
                and hasattr(self.dataset, "set_epoch")
            ):
                # Hugging Face's workers share the epoch, and would each add to it.
                self.dataset.set_epoch(told := self.wanted)
            for job in [-1] * turn + [self.wanted] * (self.readers - turn):
                self.asked.append(job)
                yield job
            turn = 0

    def take(self, loaded: Iterator[Any]) -> tuple[int, Any, Any]:
        batch, note = next(loaded)
        if not note.is_exact:
            log.error(f"WARNING: on rank {world.rank}, {NOT_REPEATED}")
        return self.asked.popleft(), batch, note

    def check_length(self, length: int) -> None:
        found = f"On rank {world.rank}, data.train yields {length} samples"
        if length < ((self.batch if spec.drop_last else 1) if has.drop_last else 1):
            raise RuntimeError(f"{found}: too few for a batch.")
        if has.counts_epochs:
            if length != (said := len(self.dataset)):
                found += f", but its length, which is to be this rank's, says {said}."
                if world.size > 1 and length <= 0.6 * said:
                    raise RuntimeError(found)
                if not self.place["passes"]:
                    log.error(f"WARNING: {found}")

    def one_pass(self, loaded: Iterator[Any]) -> Iterator[Any]:
        place, dry = self.place, dict[int, Any]()
        while len(dry) < self.readers:
            job, batch, note = self.take(loaded)
            if job != place["passes"] or note.worker in dry:
                continue
            if note.worker not in self.firsts:
                self.firsts[note.worker] = note.place["check"]
                require_distinct_parts(self.firsts.values(), "data.train")
            if note.rest is None:
                place["workers"][note.worker] = note.place
                place["turn"] = (note.worker + 1) % self.readers
                yield batch
            else:
                dry[note.worker] = note
        self.check_length(sum(note.length for note in dry.values()))
        self.wanted += 1
        while self.asked and self.asked[0] < self.wanted:
            self.take(loaded)  # That sets the workers off on the next pass.
        rest = [sample for worker in sorted(dry) for sample in dry[worker].rest]
        if has.drop_last:
            rest = (
                rest[: len(rest) - len(rest) % self.batch] if spec.drop_last else rest
            )
        while samples := rest[place["used"] * self.batch :][: self.batch]:
            place["used"] += 1
            reseed(args.seed, "rest", world.rank, place["passes"], place["used"])
            yield spec.collate(samples)
        self.begin(self.wanted, [dry[worker].place for worker in sorted(dry)])

    def read(self) -> Iterator[Any]:
        reader = PartReader(self.dataset, self.batch, list(self.place["workers"]))
        jobs = self.jobs(self.place["turn"])
        loaded = start_loading(make_loader(reader, jobs, tuple, self.workers))
        batches = (b for _ in itertools.count() for b in self.one_pass(loaded))
        if has.distributed:
            first = next(batches)
            firsts = world.gather(list(self.firsts.values()))
            require_distinct_parts(itertools.chain(*firsts), "data.train")
            yield first
        yield from batches
