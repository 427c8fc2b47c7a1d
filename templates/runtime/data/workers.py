"""Loading ahead, in processes that leave signals to the training process."""

import atexit
import signal
import time
from typing import Any

import torch
from torch.utils.data import DataLoader

from runtime.core.stopping import kill_workers, stop
from runtime.core.world import world


def ignore_stop_signals(_worker: int) -> None:
    for number in stop.signals:
        signal.signal(number, signal.SIG_IGN)


def as_it_is(batch: Any) -> Any:
    return batch


def make_loader(reader: Any, jobs: Any, workers: int, persistent: bool = False) -> Any:
    """It gives `reader[job]` for each of the jobs."""
    return DataLoader(
        reader,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=as_it_is,
        pin_memory=world.device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=torch.Generator(),
        persistent_workers=persistent and workers > 0,
    )


def end_workers() -> None:
    if hasattr(signal, "SIGCHLD"):  # torch would report their deaths as errors.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    kill_workers()


def start_loading(loader: Any) -> Any:
    """An iterator over its batches."""
    if loader.num_workers == 0:  # The loader would only add its own cost.
        return (loader.dataset[job] for job in loader.sampler)
    if world.size > 1:
        time.sleep(0.005)  # Before Python 3.12, a fork can hang while gloo is busy.
    atexit.register(end_workers)
    if not hasattr(signal, "pthread_sigmask"):
        return iter(loader)
    # New workers inherit the block, which covers them until they ignore signals.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop.signals)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
