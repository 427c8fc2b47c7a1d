"""Batches whose samples are of one group."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def aspect_ratio_groups(dataset: Any) -> Any:
    """The `flag` with which the built-in and mmdet's datasets mark wide images."""
    if hasattr(dataset, "flag"):
        return dataset.flag
    if hasattr(dataset, "datasets"):
        return np.concatenate([aspect_ratio_groups(part) for part in dataset.datasets])
    sys.exit("`group_by: aspect_ratio` needs a dataset with a `flag` per sample.")


class GroupedOrder:
    """An epoch's order, in which each device's batch comes from one group.

    The length is mmcv's: each group fills whole global batches. Apart from that, the
    order does not depend on the count of devices.
    """

    def __init__(
        self,
        ids: Sequence[Any],
        samples: int,
        batch_size: int,
        devices: int,
        shuffled: Callable[[int, int], Any],
    ) -> None:
        if len(ids) != samples:
            sys.exit(f"data.group_by gave {len(ids)} ids for {samples} samples.")
        labels = np.asarray(ids)
        self.groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        self.batch_size = batch_size
        self.shuffled = shuffled
        whole = batch_size * devices
        self.samples = sum(math.ceil(len(g) / whole) * whole for g in self.groups)

    def __call__(self, epoch: int) -> Any:
        """Each group is shuffled and cut into batches, which are then shuffled."""
        places = self.shuffled(sum(map(len, self.groups)), epoch)
        rows = []
        for group in self.groups:
            shape = (math.ceil(len(group) / self.batch_size), self.batch_size)
            rows.append(np.resize(group[np.argsort(places[group])], shape))
        batches = np.concatenate(rows)
        return batches[self.shuffled(len(batches), epoch)].ravel()
