"""Orders of an epoch other than a plain shuffle."""

import itertools
import sys
from typing import Any

import numpy as np

from runtime.core.randomness import reseed
from runtime.slots import args, has, spec


def sample_order(samples: int, epoch: int) -> Any:
    if has.shuffle_set:
        if not spec.shuffle:
            return np.arange(samples)
    return np.random.RandomState([args.seed, epoch]).permutation(samples)


class SampledOrder:
    """The order that the user's sampler gives, drawn alike on every rank."""

    def __init__(self, sampler: Any) -> None:
        if getattr(sampler, "num_replicas", getattr(sampler, "world_size", 1)) > 1:
            sys.exit(
                "data.sampler must give the whole epoch, since the script splits it "
                "among the ranks. Give it `num_replicas: 1` and `rank: 0`."
            )
        self.sampler, self.samples = sampler, len(sampler)

    def __call__(self, epoch: int) -> Any:
        reseed(args.seed, "sampler", epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        indices = iter(self.sampler)
        order = np.array(list(itertools.islice(indices, 1)))
        if order.ndim == 1 and order.dtype.kind in "iu":  # 8 bytes each, and no list
            missing = itertools.repeat(-sys.maxsize)
            padded = itertools.chain(order, indices, missing)
            order = np.fromiter(padded, np.int64, self.samples)
            if order[-1] == -sys.maxsize:
                order = order[: order.argmin()]
        if rest := list(indices):
            order = np.array([*order, *rest])
        if order.shape != (self.samples,):
            sys.exit(
                f"data.sampler must give {self.samples} single indices in each epoch, "
                f"as its length says, but gave an array of shape {order.shape}."
            )
        return order
