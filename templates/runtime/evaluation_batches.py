"""Each rank's share of held-out data."""

from collections.abc import Iterator, Sequence
from typing import Any

from runtime.devices import to_device
from runtime.errors import RunError
from runtime.loading import BatchReader, count_samples, make_loader
from runtime.randomness import reseed
from runtime.stopping import Interrupted, stop
from runtime.world import gather_on_main, world


def split_into_batches(dataset: Any, size: int) -> list[range]:
    """The same batches for any process count, so the score is the same too."""
    indices = range(count_samples(dataset))
    if not indices:
        raise RunError("There is nothing to evaluate: the dataset is empty.")
    return [indices[start : start + size] for start in indices[::size]]


def batches_of_rank(
    reader: BatchReader, batches: Sequence[range], seed: int, workers: int
) -> Iterator[tuple[range, Any]]:
    """This rank's share of `batches`, on the device and with their indices."""
    own = batches[world.rank :: world.size]
    jobs = [(f"{seed} evaluate {indices}", 0, indices or batches[0]) for indices in own]
    for indices, batch in zip(own, make_loader(reader, jobs, workers)(), strict=True):
        reseed(seed, "predict", indices.start)
        yield indices, to_device(batch, world.device)


def evaluation_batches(
    reader: BatchReader, batches: Sequence[range], seed: int, workers: int
) -> Iterator[tuple[range, Any]]:
    """This rank's batches, until a signal makes all ranks give up."""
    cut_short = False
    for loaded in batches_of_rank(reader, batches, seed, workers):
        if cut_short := stop.wanted():
            break
        yield loaded
    if any(world.gather(cut_short)):
        raise Interrupted


def lockstep_batches(
    reader: BatchReader, batches: Sequence[range], seed: int, workers: int
) -> Iterator[tuple[range, Any]]:
    """Equally many batches on each rank. One that only fills up has no indices."""
    fillers = [range(0)] * (-len(batches) % world.size)
    for loaded in batches_of_rank(reader, [*batches, *fillers], seed, workers):
        if any(world.gather(stop.wanted())):
            raise Interrupted
        yield loaded


def in_dataset_order(kept: dict[int, Any]) -> list[Any]:
    """What all ranks have kept by sample index, as one list on rank 0."""
    merged = {k: v for own in gather_on_main(kept) for k, v in own.items()}
    return [merged[index] for index in sorted(merged)]
