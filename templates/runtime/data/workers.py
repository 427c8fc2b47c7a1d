"""Loading ahead, in processes that leave signals to the training process."""

import atexit
import multiprocessing
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from runtime.core.stopping import stop
from runtime.core.world import world
from runtime.data.loading import load_samples, reseed_dataset
from runtime.slots import has, spec


@dataclass
class Reader:
    """A dataset whose keys are jobs: a seed, and the indices of a batch."""

    dataset: Any
    if has.reseeds:
        # Made here, since a worker that is spawned does not know the flags.
        reseed: Any = field(default_factory=lambda: spec.reseed)

    def __getitem__(self, job: Any) -> Any:
        if has.reseeds:
            reseed_dataset(self.reseed, self.dataset, job[0])
        return load_samples(self.dataset, *job)


def ignore_stop_signals(_worker: int) -> None:
    for number in stop.signals:
        signal.signal(number, signal.SIG_IGN)


def kill_workers() -> None:
    """They ignore the SIGTERM with which Python would end them."""
    if hasattr(signal, "SIGCHLD"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():
        worker.kill()


def make_loader(
    reader: Any, jobs: Any, collate: Any, workers: int, persistent: bool = False
) -> Any:
    return DataLoader(
        reader,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=collate,
        pin_memory=world.device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=torch.Generator(),
        persistent_workers=persistent and workers > 0,
    )


def start_loading(loader: Any) -> Iterator[Any]:
    if has.may_lack_workers:
        if getattr(loader, "num_workers", None) == 0:  # It would only add its own cost.
            return (loader.collate_fn(loader.dataset[job]) for job in loader.sampler)
    if has.distributed:
        # On some Pythons before 3.12, a fork hangs if a thread of gloo is still busy.
        time.sleep(0.005 if world.size > 1 else 0)
    # New workers inherit the block, which covers them until they ignore signals.
    if can_block := hasattr(signal, "pthread_sigmask"):
        before = signal.pthread_sigmask(signal.SIG_BLOCK, stop.signals)
    batches: Iterator[Any] = iter(loader)
    if can_block:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    atexit.register(kill_workers)
    return batches


def load_ahead(loader: Any) -> Iterator[Any]:
    """One pass for the whole run, so workers load on through evaluations and saves."""
    yield from start_loading(loader)  # not before the run has resumed
