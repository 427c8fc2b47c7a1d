"""Saving while training goes on."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from parts.base.devices import to_cpu
from runtime.core.names import State
from runtime.core.stopping import stop
from runtime.core.world import on_main, world
from runtime.storage.checkpoints import store


class Writer:
    """One write at a time, in a thread. If it fails, `finish` raises on all ranks."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.pending: list[Future[None]] = []

    def start(self, write: Callable[[], None]) -> None:
        self.pending = [self.thread.submit(write)]
        self.pending[0].add_done_callback(self.stop_if_failed)

    def stop_if_failed(self, written: Future[None]) -> None:
        if written.exception():
            stop.signalled = True  # Stopping takes a save, which calls `finish` first.

    def finish(self) -> None:
        pending, self.pending = self.pending, []
        wait(pending)
        on_main(lambda: [future.result() for future in pending])


writer = Writer()


def store_in_background(name: str, checkpoint: State) -> None:
    """Training waits for a copy of the state, and not for the disk."""
    writer.finish()
    if world.rank == 0:
        snapshot = copy.deepcopy(to_cpu(checkpoint))
        writer.start(lambda: store(name, snapshot))
