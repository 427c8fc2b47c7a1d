"""Telling the epoch to those who ask for it."""

from typing import Any


def set_epoch(target: Any, epoch: int) -> None:
    """Tell a model or dataset the epoch, or else the datasets that it wraps."""
    if hasattr(target, "set_epoch"):
        target.set_epoch(epoch)
    elif hasattr(target, "dataset"):
        set_epoch(target.dataset, epoch)
    else:
        for dataset in getattr(target, "datasets", ()):
            set_epoch(dataset, epoch)
