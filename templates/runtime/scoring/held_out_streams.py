"""Scoring each sample of an iterable dataset once."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from parts.base.devices import to_device
from runtime.core.randomness import reseed
from runtime.core.stopping import stop
from runtime.core.world import world
from runtime.data.fingerprints import (
    fingerprint,
    require_distinct_parts,
    require_same_stream,
)
from runtime.data.loading import reseed_dataset
from runtime.data.workers import make_loader, start_loading
from runtime.slots import args, has, spec


class HeldOutStream(IterableDataset[Any]):
    """Yields, for each round of the ranks: a size, a fingerprint and this rank's batch."""

    def __init__(self, dataset: Any) -> None:
        # A worker that is spawned knows neither the flags nor the world.
        self.dataset, self.collate = dataset, spec.val_collate
        self.seed, self.batch = args.seed, spec.val_batch_size
        self.rank, self.ranks = world.rank, world.size
        if has.reseeds:
            self.reseed = spec.reseed
        self.scored = 0

    def sample_lists(self, seed: str) -> Iterator[list[Any]]:
        reseed(seed)
        samples = (sample for sample in self.dataset if sample is not None)
        for number in itertools.count():
            reseed(seed, number)
            if has.reseeds:
                reseed_dataset(self.reseed, self.dataset, seed, number)
            if not (batch := list(itertools.islice(samples, self.batch))):
                return
            yield batch

    def __iter__(self) -> Iterator[Any]:
        if has.splits_itself:
            worker = info.id if (info := get_worker_info()) else 0
            for own in self.sample_lists(f"{self.seed} evaluate {self.rank} {worker}"):
                yield len(own), fingerprint(own), self.collate(own)
        else:
            lists = self.sample_lists(f"{self.seed} evaluate")
            while turn := list(itertools.islice(lists, self.ranks)):
                own = turn[self.rank] if self.rank < len(turn) else []
                yield len(own), fingerprint(turn[0]), self.collate(own) if own else None


STREAM_LOADERS = dict[int, Any]()


def samples_in(dataset: Any) -> int:
    """Those of a stream are known once it has been scored."""
    loader = STREAM_LOADERS.get(id(dataset))
    return len(dataset) if loader is None else int(loader.dataset.scored)


def stream_batches(dataset: Any) -> Iterator[Any]:
    """This rank's batches. The ranks meet at each, to number the samples."""
    if has.scores_whole_set:
        if has.splits_itself:
            sys.exit(
                "`eval: dataset` needs the order of a whole stream, not its parts."
            )
    workers = spec.val_workers if has.splits_itself else min(spec.val_workers, 1)
    loader = make_loader(
        HeldOutStream(dataset), None, tuple, workers, spec.keeps_workers
    )
    loader = STREAM_LOADERS.setdefault(id(dataset), loader)
    loaded = start_loading(loader) if workers else iter(loader.dataset)
    scored = 0
    if has.splits_itself:
        firsts: list[list[int]] = []
    for number in itertools.count():
        size, check, batch = next(loaded, (0, [], None))
        is_signalled = stop.signalled if has.trains else False
        reports = world.gather((size, is_signalled, check))
        sizes, signals, _ = zip(*reports)
        if has.splits_itself:
            if number < max(workers, 1):
                firsts += [report[2] for report in reports]
                require_distinct_parts(firsts, "held-out data")
        elif has.compares_streams:
            require_same_stream([report[2] for report in reports], "held-out data")
        if any(signals) or not any(sizes):
            break
        if not has.scores_whole_set:
            if args.smoke and number == 2:
                break
        first, scored = scored + sum(sizes[: world.rank]), scored + sum(sizes)
        if has.lockstep:
            if not all(sizes):  # A rank that has run dry fills up with another's batch.
                batches = world.gather(batch)
                batch = batch if size else batches[sizes.index(max(sizes))]
            reseed(args.seed, "predict", first)
            yield range(first, first + size), to_device(batch, world.device)
        elif size:
            reseed(args.seed, "predict", first)
            yield range(first, first + size), to_device(batch, world.device)
    if not (scored or any(signals)):
        sys.exit("There is nothing to evaluate: the stream is empty.")
    loader.dataset.scored = scored
