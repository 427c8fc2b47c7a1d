"""Saving while training goes on."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from runtime.aliases import State
from runtime.checkpoints import Checkpoints
from runtime.devices import to_cpu
from runtime.stopping import stop
from runtime.world import world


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
        world.on_main(lambda: [future.result() for future in pending])


class BackgroundCheckpoints(Checkpoints):
    """Training waits for a copy of the state, and not for the disk."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.writer = Writer()

    def write(self, path: Path, checkpoint: State, outdated: list[str]) -> None:
        self.writer.finish()
        if world.rank == 0:
            snapshot = copy.deepcopy(to_cpu(checkpoint))
            self.writer.start(lambda: self.store(path, snapshot, outdated))
