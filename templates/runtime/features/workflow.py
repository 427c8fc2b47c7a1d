"""The `val` phases of a workflow"""

from collections.abc import Sequence
from typing import Any

from parts.schedules.intervals import due_val_units
from runtime.core.progress import Progress
from runtime.core.world import world


def val_units(workflow: Sequence[Any], progress: Progress) -> range:
    """Those that are due now: passes in a run of epochs, and else batches."""
    if not progress.epochs:
        return due_val_units(workflow, progress.iteration, progress.finished)
    if progress.between_epochs or progress.finished:
        return due_val_units(workflow, progress.epoch, progress.finished)
    return range(0)


def batches_in(units: range, batches: list[range]) -> list[range]:
    """A unit is a batch for each rank. A phase continues where the last one ended."""
    numbers = range(units.start * world.size, units.stop * world.size)
    return [batches[number % len(batches)] for number in numbers]
