"""When evaluations and the `val` phases of a workflow are due."""

from collections.abc import Sequence
from typing import Any


def interval_at(count: int, first: int, changes: list[list[int]]) -> int:
    """The interval of the last change that `count` has reached."""
    reached = [interval for start, interval in changes if start <= count]
    return reached[-1] if reached else first


def due_val_units(workflow: Sequence[Any], trained: int, is_last: bool) -> range:
    """The `val` units that follow so many `train` units, numbered through the run.

    A last round that the run's length cuts short still gets its `val` phases.
    """
    train_total = sum(count for mode, count in workflow if mode == "train")
    val_total = sum(count for mode, count in workflow if mode == "val")
    rounds = max(trained - 1, 0) // train_total
    position = rounds * train_total
    first = rounds * val_total
    due = 0
    coming = [] if is_last else workflow  # The next round may open with a `val` phase.
    for mode, count in [*workflow, *coming]:
        if mode == "train":
            position += count
        elif position < trained:
            first += count
        elif position == trained or is_last:
            due += count
    return range(first, first + due)


def is_due(count: int, interval: int, start: int) -> bool:
    return count >= start and (count - start) % interval == 0
