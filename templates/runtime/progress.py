"""The position in a run."""

from typing import Any

from runtime.errors import RunError, log

State = dict[str, Any]


class Progress:
    """How far the run has come. Data order, schedules and seeds follow from this."""

    iteration = 0  # completed iterations
    epoch = 0  # completed epochs
    sample = 0  # consumed samples of this epoch, on all ranks together
    ended_early = False

    def __init__(
        self, samples: int, batch: int, drop_last: bool, epochs: int = 0, iters: int = 0
    ) -> None:
        self.samples, self.batch, self.epochs = samples, batch, epochs
        self.smallest_batch = batch if drop_last else 1
        self.iters_per_epoch = self.batches_from(0)
        if self.iters_per_epoch < 1:
            raise RunError(f"data.train has {samples} samples: too few for a batch.")
        self.max_iters = self.last_iteration = iters or epochs * self.iters_per_epoch
        # The place among `max_iters`. Unlike `iteration`, it follows a new batch size.
        self.elapsed = 0

    def batches_from(self, sample: int) -> int:
        return (self.samples - sample - self.smallest_batch) // self.batch + 1

    @property
    def inner_iter(self) -> int:
        return self.iters_per_epoch - self.batches_from(self.sample)

    @property
    def finished(self) -> bool:
        return self.iteration >= self.last_iteration or self.ended_early

    def advance(self) -> None:
        self.iteration += 1
        self.elapsed += 1
        self.sample += self.batch
        if self.batches_from(self.sample) < 1:
            self.epoch, self.sample = self.epoch + 1, 0

    def save(self) -> State:
        names = ("iteration", "epoch", "sample", "batch", "ended_early")
        return {"progress": {name: getattr(self, name) for name in names}}

    def restore(self, checkpoint: State) -> None:
        saved = dict(checkpoint["progress"])
        if (batch := saved.pop("batch")) != self.batch:
            log.warning(f"The global batch changes from {batch} to {self.batch}.")
        vars(self).update(saved, elapsed=saved["iteration"])
        if self.batches_from(self.sample) < 1:
            self.epoch, self.sample = self.epoch + 1, 0
        if self.epochs:
            self.elapsed = self.epoch * self.iters_per_epoch + self.inner_iter
        self.last_iteration = self.iteration + self.max_iters - self.elapsed


def every_epochs(progress: Progress, interval: int, start: int = 0) -> bool:
    """True after each `interval` epochs, and at the end of the run."""
    since = progress.epoch - start
    due = progress.sample == 0 and since >= 0 and since % interval == 0
    return due or progress.finished


def every_iters(progress: Progress, interval: int, start: int = 0) -> bool:
    """True after each `interval` iterations, and at the end of the run."""
    since = progress.iteration - start
    return (since >= 0 and since % interval == 0) or progress.finished


def every_inner_iters(progress: Progress, interval: int) -> bool:
    """True after each `interval` iterations of an epoch, and at the epoch's end."""
    return progress.inner_iter % interval == 0 or progress.finished


def window_size(progress: Progress, accumulate: int) -> int:
    """The length of the current accumulation window; the last one may be short."""
    first = progress.iteration - progress.iteration % accumulate
    return min(accumulate, progress.last_iteration - first)


def ends_window(progress: Progress, accumulate: int) -> bool:
    return progress.iteration % accumulate == window_size(progress, accumulate) - 1


def turns_in_window(progress: Progress, accumulate: int, every: int) -> int:
    """How many iterations of the current window are multiples of `every`."""
    first = progress.iteration - progress.iteration % accumulate
    return (first + window_size(progress, accumulate)) // every - first // every


def val_units(workflow: list[tuple[str, int]], trained: int, finished: bool) -> range:
    """The `val` units that follow `trained` training units, numbered through the run.

    A last round that the run's length cuts short still gets its `val` phases.
    """
    train_total = sum(count for mode, count in workflow if mode == "train")
    val_total = sum(count for mode, count in workflow if mode == "val")
    rounds = max(trained - 1, 0) // train_total
    position, first = rounds * train_total, rounds * val_total
    due = 0
    for mode, count in workflow * (1 if finished else 2):
        if mode == "train":
            position += count
        elif position < trained:
            first += count
        elif position == trained or finished:
            due += count
    return range(first, first + due)
