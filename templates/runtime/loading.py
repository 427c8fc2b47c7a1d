"""From indices to a batch, in this process or in workers."""

import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Generator
from torch.utils.data import DataLoader, IterableDataset

from runtime.errors import RunError
from runtime.randomness import reseed
from runtime.stopping import STOP_SIGNALS
from runtime.world import world

Collate = Callable[[list[Any]], Any]


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        raise RunError(
            "An iterable dataset can only be the one `data.train` of an `iters` run "
            "without `sampler`, `group_by` or an interval in epochs."
        )
    return len(dataset)


@dataclass
class BatchReader:
    """Turns (seed, epoch, indices) into the same batch in whichever process runs it."""

    dataset: Any
    collate: Collate

    def __getitem__(self, job: tuple[str, int, Sequence[int]]) -> Any:
        seed, _, indices = job
        reseed(seed, gpu=False)
        samples = []
        for index in indices:
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                source = f"sample {index} of {type(self.dataset).__name__}"
                raise RuntimeError(f"Cannot load {source}: {error!r}") from error
        return self.collate(samples)


def ignore_stop_signals(_worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def unchanged(batch: Any) -> Any:
    return batch


def make_loader(
    reader: Any, jobs: Any, workers: int, persistent: bool = False
) -> Callable[[], Iterator[Any]]:
    """A function that starts one pass over `jobs`."""
    if workers == 0 and world.device.type != "cuda":
        return partial(map, reader.__getitem__, jobs)
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=unchanged,
        pin_memory=world.device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=Generator(),
        persistent_workers=persistent and workers > 0,
    )

    def start() -> Iterator[Any]:
        # New workers inherit the block, which covers them until they ignore signals.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return start


def collate_lists(samples: list[Any]) -> Any:
    """One list per field, for samples whose sizes differ."""
    if isinstance(samples[0], dict):
        return {key: [sample[key] for sample in samples] for key in samples[0]}
    if isinstance(samples[0], (list, tuple)):
        return tuple(list(field) for field in zip(*samples, strict=True))
    return (samples,)
