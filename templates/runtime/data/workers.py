"""Loading ahead, in processes that leave signals to the training process."""

import atexit
import signal
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from runtime.core.stopping import kill_workers, stop
from runtime.core.world import world

open_loaders = weakref.WeakSet[Any]()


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


@contextmanager
def signals_blocked() -> Iterator[None]:
    """New workers inherit the block, which covers them until they ignore signals."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop.signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_loading(loader: Any) -> Any:
    """An iterator over its batches."""
    if loader.num_workers == 0:  # The loader would only add its own cost.
        return (loader.dataset[job] for job in loader.sampler)
    if world.size > 1:
        time.sleep(0.005)  # Before Python 3.12, a fork can hang while gloo is busy.
    atexit.register(end_workers)
    with signals_blocked():
        loaded = iter(loader)
    open_loaders.add(loaded)
    return loaded


def close_loaders() -> None:
    """A traceback or a cycle would keep them, and so their workers, after `main`."""
    for loaded in list(open_loaders):
        loaded._shutdown_workers()
    open_loaders.clear()
