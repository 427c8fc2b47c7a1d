"""The position in a run."""

import sys

from runtime.core.names import State, log
from runtime.core.world import world


def ceil_divide(count: int, size: int) -> int:
    """Exact for any count, as a division of floats is not."""
    return (count + size - 1) // size


class Progress:
    """How far the run has come. Data order, schedules and seeds follow from this."""

    def __init__(
        self,
        samples: int,
        batch: int,
        epochs: int = 0,
        iterations: int = 0,
        drop_last: bool = False,
        is_trial: bool = False,
    ) -> None:
        self.samples = samples  # in an epoch
        self.batch = batch  # samples in a step of all ranks
        # No batch starts at this sample or later.
        self.end = samples - batch + 1 if drop_last else samples
        if self.end <= 0:
            sys.exit(f"data.train has {samples} samples: too few for a batch.")
        sizes = world.gather(samples)
        if len(set(sizes)) > 1:
            sys.exit(f"The ranks' data.train differ in length: {sizes}.")
        self.iters_per_epoch = ceil_divide(self.end, batch)
        self.epochs = epochs  # 0 in a run that counts iterations
        self.max_iters = iterations or epochs * self.iters_per_epoch
        self.allowed = 3 if is_trial else sys.maxsize  # further iterations

        self.iteration = 0  # those that are done
        self.epoch = 0
        self.sample = 0  # within the epoch
        self.ended_early = False
        self.awaits_evaluation = False  # One is due, and has not ended.
        self.scores: dict[str, tuple[float, ...]] = {}  # that a schedule watches
        self.advance(0)

    def advance(self, steps: int = 1) -> None:
        self.iteration += steps
        self.allowed -= steps
        self.sample += steps * self.batch
        if self.sample >= self.end:
            self.epoch += 1
            self.sample = 0
        self.between_epochs = self.sample == 0
        left_in_epoch = ceil_divide(self.end - self.sample, self.batch)
        self.inner_iter = self.iters_per_epoch - left_in_epoch
        next_batch = min(self.batch, self.samples - self.sample)
        self.share = ceil_divide(next_batch, world.size)  # of each rank
        self.elapsed = self.iteration
        if self.epochs:  # This follows the data when a resume changes the batch size.
            self.elapsed = self.epoch * self.iters_per_epoch + self.inner_iter
        self.iters_left = min(self.max_iters - self.elapsed, self.allowed)
        self.finished = self.iters_left <= 0 or self.ended_early

    def end_early(self) -> None:
        self.ended_early = True
        self.finished = True

    @property
    def is_complete(self) -> bool:
        return self.finished and not self.awaits_evaluation

    def state_dict(self) -> State:
        names = ["iteration", "epoch", "sample", "batch", "ended_early"]
        if self.scores:
            names.append("scores")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: State) -> None:
        if state["batch"] != self.batch:
            change = f"changes from {state['batch']} to {self.batch}"
            log.warning(f"WARNING: The global batch {change}.")
        self.iteration = state["iteration"]
        self.epoch = state["epoch"]
        self.sample = state["sample"]
        self.ended_early = state.get("ended_early", False)
        self.scores = state.get("scores", {})
        self.advance(0)


def every_epochs(progress: Progress, interval: int, start: int = 0) -> bool:
    """True after each `interval` epochs, and at the end of the run."""
    since = progress.epoch - start
    due = progress.between_epochs and since >= 0 and since % interval == 0
    return due or progress.finished


def every_iters(progress: Progress, interval: int, start: int = 0) -> bool:
    """True after each `interval` iterations, and at the end of the run."""
    since = progress.iteration - start
    return (since >= 0 and since % interval == 0) or progress.finished
