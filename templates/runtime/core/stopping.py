"""Stopping on a signal."""

import faulthandler
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.core.names import log
from runtime.core.world import world


def is_interactive() -> bool:
    """Whether this is a notebook's kernel or a prompt, which outlives the run."""
    return hasattr(sys, "ps1")


def kill_workers() -> None:
    """They ignore the SIGTERM with which Python would end them."""
    for worker in multiprocessing.active_children():
        worker.kill()


class Stop:
    """A signal only sets a flag, so that the loop can save before it ends."""

    signals = (signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", signal.SIGINT))
    signalled = False  # on this rank
    agreed = False  # by all ranks
    launcher = 0  # the process id of torchrun

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.signalled = self.agreed = False
        self.next_vote = self.voted_at = 0  # iterations
        self.vote_time = -math.inf
        self.launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else 0
        # Python writes each signal's number into this socket, even if a step is stuck.
        receiver, sender = socket.socketpair()
        sender.setblocking(False)
        threading.Thread(target=self.watch, args=[receiver], daemon=True).start()
        earlier_socket = signal.set_wakeup_fd(sender.fileno())
        handlers = {number: signal.getsignal(number) for number in self.signals}
        for number in self.signals:
            signal.signal(number, self.notice_signal)
        try:
            yield
        finally:
            self.signalled = False
            for number, handler in handlers.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(earlier_socket)
            sender.shutdown(socket.SHUT_WR)
            sender.close()

    def notice_signal(self, number: int, _: object) -> None:
        if self.signalled and number == signal.SIGINT and is_interactive():
            raise KeyboardInterrupt
        self.signalled = True

    def watch(self, receiver: socket.socket) -> None:
        """Answer the first signal at once, and end the process at a second Ctrl-C."""
        first_at = None
        with receiver:
            while received := receiver.recv(1):
                number = received[0]
                if first_at is None and number in self.signals:
                    first_at = time.monotonic()
                    log.warning(
                        "The run will save and stop. Ctrl-C now ends it unsaved."
                    )
                elif is_interactive():
                    continue
                # torchrun passes one Ctrl-C on twice, within a moment.
                elif number == signal.SIGINT and time.monotonic() > (first_at or 0) + 1:
                    faulthandler.dump_traceback(2)
                    kill_workers()
                    os._exit(128 + signal.SIGINT)

    def notice_orphaning(self) -> None:
        """torchrun dies of a signal that it does not forward, such as SIGUSR1."""
        if self.launcher and os.getppid() != self.launcher:
            self.signalled = True

    def vote(self, iteration: int) -> None:
        """The ranks compare flags about once a second, since each step would be slow."""
        is_urgent = self.signalled and world.size == 1
        if iteration < self.next_vote and not is_urgent:
            return
        self.notice_orphaning()
        now = time.monotonic()
        steps = iteration - self.voted_at
        steps_per_second = int(steps / max(now - self.vote_time, 1e-6))
        stride = min(steps_per_second, 2 * steps)
        signals, strides = zip(*world.gather((self.signalled, stride)), strict=True)
        self.agreed = any(signals)
        self.next_vote = iteration + strides[0]
        self.voted_at = iteration
        self.vote_time = now


stop = Stop()


class Timer:
    """Rings on all ranks together, at the first vote after each interval."""

    def __init__(self, minutes: float) -> None:
        self.seconds = 60 * minutes
        self.started = time.monotonic()

    def rings(self, iteration: int) -> bool:
        if world.size > 1 and stop.voted_at != iteration:
            return False
        rings = any(world.gather(time.monotonic() - self.started >= self.seconds))
        if rings:
            self.started = time.monotonic()
        return rings
