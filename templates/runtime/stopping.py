"""Decisions that all ranks must take at the same iteration."""

import math
import os
import signal
import time

from runtime.world import world

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Stop:
    """A signal only sets a flag. The ranks compare flags about once a second."""

    signalled = False
    agreed = False
    next_vote = voted_at = 0  # iterations
    vote_time = -math.inf
    parent = os.getppid()

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "signalled", True))

    def wanted(self) -> bool:
        # torchrun dies of a signal that it does not forward, such as SIGUSR1.
        orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self.parent
        return self.signalled or orphaned

    def vote(self, iteration: int) -> None:
        if self.signalled and world.size == 1:
            self.agreed = True
        elif iteration >= self.next_vote:
            steps, now = iteration - self.voted_at, time.monotonic()
            per_second = int(steps / (now - self.vote_time))
            self.voted_at, self.vote_time = iteration, now
            wishes, paces = zip(*world.gather((self.wanted(), per_second)), strict=True)
            self.agreed |= any(wishes)
            self.next_vote = iteration + min(paces[0], 2 * steps)  # alike on all ranks


stop = Stop()


class Interrupted(Exception):
    """All ranks have given up an evaluation in order to stop."""


class Timer:
    """Rings on all ranks at once, at the first vote after `minutes` have passed."""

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
