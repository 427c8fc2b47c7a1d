"""Seeding a dataset's own generators"""

import zlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset

from parts.datasets.holdout import SplitPart


def reseed_dataset(function: Callable[..., Any], dataset: Any, *position: Any) -> None:
    """Call `data.reseed` with a seed of its own, and one that any library takes."""
    function(dataset, zlib.crc32(f"own {position}".encode()) >> 1)


def reseed_each(function: Callable[..., Any], dataset: Any, *position: Any) -> None:
    """The same for each of the datasets that the spec has joined."""
    if type(dataset) is ConcatDataset:
        for number, part in enumerate(dataset.datasets):
            reseed_each(function, part, *position, number)
    else:
        reseed_dataset(function, dataset, *position)


def reseed_whole(function: Callable[..., Any], dataset: Any, *position: Any) -> None:
    """The same for each dataset that a holdout has taken a part of."""
    for number, part in enumerate(getattr(dataset, "datasets", [dataset])):
        source = part.dataset if isinstance(part, SplitPart) else part
        reseed_dataset(function, source, *position, number)
