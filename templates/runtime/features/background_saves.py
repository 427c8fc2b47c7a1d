"""Saving while training goes on"""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from parts.base.devices import to_cpu
from runtime.checkpoints.files import CheckpointFiles
from runtime.core.names import State
from runtime.core.stopping import stop
from runtime.core.world import on_main, world
from runtime.folder.work_folder import WorkFolder


def stop_if_failed(written: Future[None]) -> None:
    if written.exception():
        stop.signalled = True  # Stopping takes a save, which calls `finish` first.


class BackgroundFiles(CheckpointFiles):
    """Training waits for a copy of the state, and not for the disk."""

    def __init__(self, folder: WorkFolder, keep: int = 0) -> None:
        super().__init__(folder, keep)
        self.thread = folder.cleanup.enter_context(ThreadPoolExecutor(1))
        self.pending: list[Future[None]] = []

    def start(self, write: Callable[[], None]) -> None:
        self.pending = [self.thread.submit(write)]
        self.pending[0].add_done_callback(stop_if_failed)

    def store(self, name: str, checkpoint: State, is_last: bool) -> None:
        self.finish()
        if world.rank == 0:
            snapshot = copy.deepcopy(to_cpu(checkpoint))
            self.start(lambda: self.write(name, snapshot))

    def finish(self) -> None:
        """If the write has failed, all ranks stop here."""
        pending = self.pending
        self.pending = []
        wait(pending)
        on_main(lambda: [future.result() for future in pending])
