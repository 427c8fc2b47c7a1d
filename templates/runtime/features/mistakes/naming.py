"""Calling samples after their files, and labels after their classes."""

import os
from bisect import bisect_right
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset


def file_of(dataset: Any, index: int) -> Path | None:
    """The file of a sample, where the dataset lists them as torchvision's or ours do."""
    if isinstance(dataset, IterableDataset):
        return None
    if isinstance(dataset, Subset):
        return file_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        first = [0, *dataset.cumulative_sizes][part]
        return file_of(dataset.datasets[part], index - first)
    for name in ("paths", "samples", "images"):
        entries = getattr(dataset, name, None)
        if isinstance(entries, list) and len(entries) == len(dataset):
            entry = entries[index]
            entry = (
                entry[0] if isinstance(entry, tuple) else getattr(entry, "path", entry)
            )
            if isinstance(entry, (str, os.PathLike)):
                return Path(entry)
    return None
