"""What is due at a position: logs, saves, updates and `val` phases."""

from parts.schedules.intervals import due_val_units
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


def window_size(progress: Progress, accumulate: int) -> int:
    """The length of the current accumulation window; the last one may be short."""
    return min(accumulate, progress.iteration % accumulate + progress.iters_left)


def turns_in_window(progress: Progress, accumulate: int, every: int) -> int:
    """How many iterations of the current window are multiples of `every`."""
    first = progress.iteration - progress.iteration % accumulate
    return (first + window_size(progress, accumulate)) // every - first // every


def val_units(progress: Progress) -> range:
    if has.by_epoch:
        if progress.sample and not progress.finished:
            return range(0)
    trained = progress.epoch if has.by_epoch else progress.iteration
    return due_val_units(spec.workflow, trained, progress.finished)
