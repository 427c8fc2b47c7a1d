"""The position in a run."""

import math
import sys

from runtime.core.world import world
from runtime.slots import args, has, spec


class Progress:
    """How far the run has come. Data order, schedules and seeds follow from this."""

    iteration = epoch = sample = 0  # done so far; `sample` counts within the epoch
    ended_early = False
    waited = 0.0  # seconds spent waiting for batches, since the last log line

    def __init__(self, samples: int, batch: int, length: int) -> None:
        self.samples, self.batch = samples, batch  # in an epoch, and in a step
        if has.drop_last:
            # No batch starts at this sample or later.
            self.end = samples - batch + 1 if spec.drop_last else samples
        self.iters_per_epoch = len(
            range(0, self.end if has.drop_last else samples, batch)
        )
        if not self.iters_per_epoch:
            sys.exit(f"data.train has {samples} samples: too few for a batch.")
        if has.distributed:
            if len(set(sizes := world.gather(samples))) > 1:
                sys.exit(f"The ranks' data.train differ in length: {sizes}.")
        if has.by_epoch:
            self.epochs, self.max_iters = length, length * self.iters_per_epoch
        else:
            self.max_iters = length
        if has.plateau:
            self.scores: dict[str, tuple[float, ...]] = {}  # of each evaluation so far
        self.allowed = 3 if args.smoke else sys.maxsize  # further iterations
        self.advance(0)

    def advance(self, steps: int = 1) -> None:
        self.iteration, self.allowed = self.iteration + steps, self.allowed - steps
        self.sample += steps * self.batch
        if self.sample >= (self.end if has.drop_last else self.samples):
            self.epoch, self.sample = self.epoch + 1, 0
        self.between_epochs = self.sample == 0
        rest = range(self.sample, self.end if has.drop_last else self.samples)
        self.inner_iter = self.iters_per_epoch - len(rest[:: self.batch])
        if has.drop_last:
            rest = range(self.sample, self.samples)
        coming = len(rest[: self.batch])  # samples in the next batch
        self.share = math.ceil(coming / world.size) if has.distributed else coming
        if has.by_epoch:
            # Unlike `iteration`, this follows the data when the batch size changes.
            self.elapsed = self.epoch * self.iters_per_epoch + self.inner_iter
        else:
            self.elapsed = self.iteration
        self.iters_left = min(self.max_iters - self.elapsed, self.allowed)
        self.finished = self.iters_left <= 0 or self.ended_early


def end_early(progress: Progress) -> None:
    progress.ended_early = progress.finished = True
