"""From indices to samples, and from samples to a batch."""

import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch.utils.data import ConcatDataset

from runtime.core.randomness import reseed
from runtime.slots import has


@cache
def loads_batches(kind: Any) -> bool:
    """A subclass that overrides `__getitem__` alone must not be passed over."""
    owners = [c for c in kind.__mro__ if {"__getitem__", "__getitems__"} & {*vars(c)}]
    return bool(owners and vars(owners[0]).get("__getitems__"))


def load_samples(dataset: Any, seed: str, indices: Sequence[int]) -> Any:
    reseed(seed)  # Augmentations come out alike in whichever process loads them.
    if has.may_load_batches:
        if loads_batches(dataset.__class__):
            if has.takes_ready_batches:
                return dataset.__getitems__(list(indices))
            else:
                samples = dataset.__getitems__(list(indices))
                if isinstance(samples, list) and len(samples) == len(indices):
                    return samples
                reseed(seed)  # That was a ready batch, and `collate` takes samples.
    samples = []
    for index in indices:
        try:
            samples.append(dataset[index])
        except Exception as error:
            source = f"sample {index} of {type(dataset).__name__}"
            raise RuntimeError(f"Cannot load {source}: {error!r}") from error
    return samples


def reseed_dataset(function: Any, dataset: Any, *position: Any) -> None:
    """`data.reseed`, with a seed of its own, and one that any library takes."""
    if has.joins_datasets:
        if type(dataset) is ConcatDataset:
            for number, part in enumerate(dataset.datasets):
                reseed_dataset(function, part, *position, number)
            return
    function(dataset, zlib.crc32(f"own {position}".encode()) >> 1)
