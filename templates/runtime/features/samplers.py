"""The order that a sampler gives."""

import itertools
import sys
from array import array
from typing import Any

import numpy as np

from runtime.core.randomness import reseed


class SampledOrder:
    """The order that the user's sampler gives, drawn alike on every rank."""

    def __init__(self, sampler: Any, seed: int) -> None:
        if getattr(sampler, "num_replicas", getattr(sampler, "world_size", 1)) > 1:
            sys.exit(
                "data.sampler must give the whole epoch, since the script splits it "
                "among the ranks. Give it `num_replicas: 1` and `rank: 0`."
            )
        self.sampler = sampler
        self.samples = len(sampler)
        self.seed = seed

    def __call__(self, epoch: int) -> Any:
        reseed(self.seed, "sampler", epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        indices = iter(self.sampler)
        first = list(itertools.islice(indices, 1))
        keys = itertools.chain(first, indices)
        if first and isinstance(first[0], (int, np.integer)):
            order = np.asarray(
                array("q", keys)
            )  # A list would take five times the memory.
        else:
            order = np.array(list(keys))
        if order.shape != (self.samples,):
            sys.exit(
                f"data.sampler must give {self.samples} single indices in each epoch, "
                f"as its length says, but gave an array of shape {order.shape}."
            )
        return order
