"""Orders of an epoch other than a plain shuffle."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.batches import sample_order
from runtime.errors import RunError
from runtime.randomness import reseed


class GroupedOrder:
    """An order in which each device's batch comes from one group.

    The process count only decides how far the order wraps round, so a run can resume
    on another count. The length is mmcv's: each group fills whole global batches.
    """

    def __init__(
        self,
        ids: Sequence[Any],
        samples: int,
        chunk: int,
        devices: int,
        shuffle: bool,
        seed: int,
    ) -> None:
        if len(ids) != samples:
            raise RunError(f"data.group_by gave {len(ids)} ids for {samples} samples.")
        labels = np.asarray(ids)
        self.groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        self.chunk, self.shuffle, self.seed = chunk, shuffle, seed
        batch = chunk * devices
        self.samples = sum(-(-len(group) // batch) * batch for group in self.groups)

    def __call__(self, epoch: int) -> Any:
        places = sample_order(
            sum(map(len, self.groups)), self.shuffle, self.seed, epoch
        )
        rows = []
        for group in self.groups:
            shape = (-(-len(group) // self.chunk), self.chunk)
            rows.append(np.resize(group[np.argsort(places[group])], shape))
        chunks = np.concatenate(rows)
        return chunks[sample_order(len(chunks), self.shuffle, self.seed, epoch)].ravel()


class SampledOrder:
    """The order that the user's sampler gives, drawn alike on every rank."""

    def __init__(self, sampler: Any, seed: int) -> None:
        if getattr(sampler, "num_replicas", 1) > 1:
            raise RunError(
                "data.sampler must give the whole epoch, since the script splits it "
                "among the ranks. Give it `num_replicas: 1` and `rank: 0`."
            )
        self.sampler, self.seed, self.samples = sampler, seed, len(sampler)

    def __call__(self, epoch: int) -> Any:
        reseed(self.seed, "sampler", epoch, gpu=False)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        order = np.array(list(self.sampler))
        if order.shape != (self.samples,):
            raise RunError(
                f"data.sampler must give {self.samples} single indices in each epoch, "
                f"as its length says, but gave an array of shape {order.shape}."
            )
        return order


def aspect_ratio_groups(dataset: Any) -> Any:
    """The `flag` with which the built-in and mmdet's datasets mark wide images."""
    if hasattr(dataset, "flag"):
        return dataset.flag
    if hasattr(dataset, "datasets"):
        return np.concatenate([aspect_ratio_groups(part) for part in dataset.datasets])
    raise RunError("`group_by: aspect_ratio` needs a dataset with a `flag` per sample.")
