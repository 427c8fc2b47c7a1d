"""Stopping on a signal."""

import math
import os
import signal
import time

from runtime.core.world import world
from runtime.slots import has


class Stop:
    """A signal only sets a flag, so that the loop can save before it ends."""

    signals = (signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", signal.SIGINT))
    signalled = agreed = False
    if has.distributed:
        next_vote, voted_at, vote_time = 0, 0, -math.inf
    parent = os.getppid()

    def listen(self) -> None:
        for number in self.signals:
            signal.signal(number, lambda *_: setattr(self, "signalled", True))

    def notice_orphaning(self) -> None:
        """torchrun dies of a signal that it does not forward, such as SIGUSR1."""
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self.parent:
            self.signalled = True

    def vote(self, iteration: int) -> None:
        if has.distributed:
            # The ranks compare flags about once a second, since each step would be slow.
            if iteration >= self.next_vote or (self.signalled and world.size == 1):
                self.notice_orphaning()
                steps, now = iteration - self.voted_at, time.monotonic()
                stride = min(int(steps / (now - self.vote_time)), 2 * steps)
                wishes, strides = zip(*world.gather((self.signalled, stride)))
                self.agreed, self.next_vote = any(wishes), iteration + strides[0]
                self.voted_at, self.vote_time = iteration, now
        else:
            self.notice_orphaning()
            self.agreed = self.signalled


stop = Stop()


class Timer:
    """Rings on all ranks together, at the first vote after each interval."""

    def __init__(self, minutes: float) -> None:
        self.seconds = 60 * minutes
        self.started = time.monotonic()

    def rings(self, iteration: int) -> bool:
        if has.distributed:
            if world.size > 1 and stop.voted_at != iteration:
                return False
        rings = any(world.gather(time.monotonic() - self.started >= self.seconds))
        if rings:
            self.started = time.monotonic()
        return rings
