"""Each sample's class, for splitting and balancing."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset


def targets_of(dataset: Any) -> Any:
    """An array with a row for each sample, or None where the dataset lists none."""
    if isinstance(dataset, ConcatDataset):
        parts = [targets_of(part) for part in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)
    if type(dataset) is Subset:
        whole = targets_of(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    with suppress(AttributeError, ValueError):  # Samples may differ in their shapes.
        targets = np.asarray(dataset.targets)
        if targets.shape[:1] == (len(dataset),) and targets.dtype != object:
            return targets
    return None


def class_numbers(targets: Any) -> Any:
    """From 0. A sample with several classes counts by its rarest. None for measures."""
    if targets is None:
        return None
    rows = targets.reshape(len(targets), -1)
    if rows.shape[1] > 1:
        if not np.isin(rows, (0, 1)).all():
            return None
        by_rarity = rows[:, np.argsort(rows.sum(0), kind="stable")]
        rows = np.where(by_rarity.any(1), by_rarity.argmax(1), -1)
    elif rows.dtype.kind == "f" and (rows % 1 != 0).any():
        return None
    return np.unique(rows.ravel(), return_inverse=True)[1]


def strata_of(dataset: Any) -> Any:
    """The classes or, for a regression, the tenths of the targets' range by count."""
    targets = targets_of(dataset)
    classes = class_numbers(targets)
    if classes is not None:
        return classes
    if targets is None or targets.size != len(dataset):
        return np.zeros(len(dataset), int)
    return np.digitize(targets.ravel(), np.quantile(targets, np.arange(1, 10) / 10))


class BalancedOrder:
    """An epoch's order. With a `strength` of 1, each class comes equally often."""

    def __init__(self, dataset: Any, strength: float, seed: int) -> None:
        self.classes = class_numbers(targets_of(dataset))
        if self.classes is None:
            sys.exit("data.balance needs data.train to list its classes as `targets`.")
        self.samples = len(dataset)
        self.seed = seed
        weights = np.bincount(self.classes)[self.classes] ** -float(strength)
        self.draws = weights * self.samples / weights.sum()  # of each, on average

    def __call__(self, epoch: int) -> Any:
        """No sample comes a second time before all of its class have come once."""
        generator = np.random.RandomState([self.seed, epoch])
        by_class = np.lexsort((generator.permutation(self.samples), self.classes))
        ends = np.cumsum(self.draws[by_class])
        points = np.arange(self.samples) + generator.random_sample()
        drawn = by_class.take(np.searchsorted(ends, points), mode="clip")
        return generator.permutation(drawn)


def require_two_classes(dataset: Any) -> None:
    """A single logit would train on any other label without an error."""
    targets = targets_of(dataset)
    if targets is not None and targets.max() > 1:
        found = f"data.train has the labels {np.unique(targets)[:10].tolist()}"
        remedy = "For a table, list the negative and then the positive in `classes`"
        sys.exit(f"`eval.type: binary` takes 0 and 1, but {found}. {remedy}.")
