"""What is due at a position: logs, saves, updates and `val` phases."""

from runtime.core.progress import Progress
from runtime.slots import has, spec


def every_epochs(progress: Progress, interval: int, start: int = 0) -> bool:
    """True after each `interval` epochs, and at the end of the run."""
    since = progress.epoch - start
    due = progress.between_epochs and since >= 0 and since % interval == 0
    return due or progress.finished


def every_iters(progress: Progress, interval: int, start: int = 0) -> bool:
    """True after each `interval` iterations, and at the end of the run."""
    since = progress.iteration - start
    return (since >= 0 and since % interval == 0) or progress.finished


def interval_at(count: int, first: int, changes: list[list[int]]) -> int:
    """The interval of the last change that `count` has reached."""
    return [first, *(interval for start, interval in changes if start <= count)][-1]


def window_size(progress: Progress, accumulate: int) -> int:
    """The length of the current accumulation window; the last one may be short."""
    return min(accumulate, progress.iteration % accumulate + progress.iters_left)


def turns_in_window(progress: Progress, accumulate: int, every: int) -> int:
    """How many iterations of the current window are multiples of `every`."""
    first = progress.iteration - progress.iteration % accumulate
    return (first + window_size(progress, accumulate)) // every - first // every


def val_units(progress: Progress) -> range:
    """The `val` units of the workflow that are due now, numbered through the run.

    A last round that the run's length cuts short still gets its `val` phases.
    """
    workflow, finished = spec.workflow, progress.finished
    trained = progress.epoch if has.by_epoch else progress.iteration
    if has.by_epoch:
        if progress.sample and not finished:
            return range(0)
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
