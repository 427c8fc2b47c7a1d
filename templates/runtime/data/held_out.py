"""Each rank's share of a validation or test set."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from parts.base.devices import to_device
from parts.base.warning import warn_once
from runtime.core.randomness import reseed
from runtime.core.stopping import stop
from runtime.core.world import gather_on_main, world
from runtime.data.reading import Reader, count_samples
from runtime.data.workers import make_loader, start_loading


class HeldOutReader(Reader):
    """Gives a batch together with the places of the samples that are not in it."""

    def __getitem__(self, job: Any) -> tuple[list[int], Any]:
        return [], self.collate(self.samples(*job))


class TolerantReader(Reader):
    """A dataset may give None for what it cannot read, for `collate` to drop."""

    def __getitem__(self, job: Any) -> tuple[list[int], Any]:
        samples = self.samples(*job)
        missing = [place for place, sample in enumerate(samples) if sample is None]
        if len(missing) == len(samples):
            return missing, None
        return missing, self.collate(samples)


def end_if_signalled() -> None:
    """All ranks give an evaluation up together."""
    if any(world.gather(stop.signalled)):
        stop.agreed = True
        raise InterruptedError


@dataclass
class HeldOutLoader:
    """Gives indices and their batch. The batches are the same for any count of ranks."""

    reader: Reader
    batch_size: int
    seed: int
    workers: int
    persistent: bool = True
    in_lockstep: bool = False  # whether the ranks meet at each batch
    is_trial: bool = False

    def __post_init__(self) -> None:
        self.dataset = self.reader.dataset
        self.samples = count_samples(self.dataset)
        if not self.samples:
            sys.exit("There is nothing to evaluate: the dataset is empty.")
        self.batches = [
            range(start, min(start + self.batch_size, self.samples))
            for start in range(0, self.samples, self.batch_size)
        ]
        if self.is_trial:
            del self.batches[2:]
        self.loader = make_loader(self.reader, [], self.workers, self.persistent)
        self.loaded_ahead: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self.read(self.batches)

    def __len__(self) -> int:
        return len(self.batches[world.rank :: world.size])

    def load(self, jobs: list[Any]) -> Iterator[Any]:
        loaded = self.loaded_ahead
        self.loaded_ahead = None
        if loaded is None or jobs != self.loader.sampler:
            self.loader.sampler[:] = jobs  # A loader's sampler cannot be replaced.
            loaded = start_loading(self.loader)
        return loaded

    def read(self, batches: list[range]) -> Iterator[Any]:
        own = batches[world.rank :: world.size]
        if self.in_lockstep and len(own) * world.size < len(batches):
            own.append(range(0))  # It only keeps the others company, and is not scored.
        jobs = [(f"{self.seed} evaluate {each}", each or batches[0]) for each in own]
        loaded = self.load(jobs)
        for indices in own:
            stop.notice_orphaning()
            if self.in_lockstep:
                end_if_signalled()
            elif stop.signalled:
                break
            missing, batch = next(loaded)
            reseed(self.seed, "predict", indices.start)
            present = [i for place, i in enumerate(indices) if place not in missing]
            if batch is not None:
                yield present, to_device(batch, world.device)
            elif self.in_lockstep:
                raise ValueError(f"No sample of {indices} is left; all ranks need one.")
        end_if_signalled()
        if self.loader.persistent_workers:  # They begin on the next evaluation.
            self.loaded_ahead = start_loading(self.loader)


def warn_of_mixed_labels(batch: Any) -> None:
    if not isinstance(batch, (list, tuple)) or len(batch) < 2:
        return
    labels = batch[1]
    if isinstance(labels, Tensor) and labels.dim() == 2 and labels.is_floating_point():
        is_shared_out = ((labels.sum(1) - 1).abs() < 1e-3).all()
        if is_shared_out and (labels.amax(1) < 1).any():
            remedy = "Set `data.val_collate`."
            warn_once(f"`data.collate` mixes validation labels too. {remedy}")


def in_dataset_order(by_index: dict[int, Any]) -> list[Any]:
    """The values of all ranks, on rank 0."""
    joined: dict[int, Any] = {}
    for own in gather_on_main(by_index):
        joined |= own
    return [joined[index] for index in sorted(joined)]
