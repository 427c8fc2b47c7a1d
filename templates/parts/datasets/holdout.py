"""Holding a part of the training data out for validation."""

import os
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from parts.datasets.sample_names import sample_names
from parts.datasets.strata import strata_of


def groups_in_column(name: str, dataset: Any) -> Any:
    """From a column of a table, or else from the dataset's attribute of that name."""
    if isinstance(dataset, ConcatDataset):
        return [id for part in dataset.datasets for id in groups_in_column(name, part)]
    if hasattr(dataset, "column"):
        return dataset.column(name)
    if name in getattr(dataset, "column_names", ()):  # Hugging Face's
        return list(dataset[name])
    if not hasattr(dataset, name):
        sys.exit(f"data.val.group: data.train has no column or attribute {name!r}.")
    return getattr(dataset, name)


def groups_in_file_names(pattern: str, dataset: Any) -> list[str]:
    """What the pattern finds, or its first parentheses. With a `/`, it sees folders."""
    paths = [name.replace(os.sep, "/") for name in sample_names(dataset)]
    if not paths:
        sys.exit("data.val.group.pattern needs a dataset with a list of its files.")
    groups = []
    for path in paths:
        found = re.search(pattern, path if "/" in pattern else path.rpartition("/")[2])
        if not found:
            sys.exit(f"data.val.group.pattern finds nothing in {path}.")
        groups.append(found[1] if found.groups() else found[0])
    return groups


def plain_id(value: Any) -> Any:
    """Two tensors are different keys, even where they hold the same number."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or (isinstance(value, float) and np.isnan(value)):
        sys.exit(f"data.val.group gave {value} for a sample. Each one needs a group.")
    return tuple(map(plain_id, value)) if isinstance(value, (list, tuple)) else value


def deal_samples(strata: Any, fraction: float, folds: int, generator: Any) -> Any:
    """Each sample's fold. With a `fraction`, fold 0 is that share, and fold 1 the rest."""
    ranks = generator.permutation(strata.max() + 1)[strata]
    in_turn = np.lexsort((generator.permutation(len(strata)), ranks))
    places = np.argsort(in_turn)
    if folds:
        return places % folds
    held_before = np.floor(places * fraction + 0.5)
    return np.where(np.floor((places + 1) * fraction + 0.5) > held_before, 0, 1)


def deal_groups(
    strata: Any, groups: Any, shares: Sequence[float], generator: Any
) -> Any:
    """Each sample's fold. A group goes to the fold that most lacks its classes."""
    pairs = Counter(zip(groups.tolist(), strata.tolist(), strict=True))
    spread = Counter(stratum for _, stratum in pairs)
    contents: dict[int, dict[int, int]] = defaultdict(dict)
    totals = Counter[int]()
    for (group, stratum), count in pairs.items():
        kind = stratum if spread[stratum] > 1 else -1  # One group cannot be shared out.
        contents[group][kind] = contents[group].get(kind, 0) + count
        totals[kind] += count
    sizes = np.bincount(groups)
    # Large groups go first, so that small ones can even the folds out.
    in_turn = np.lexsort((generator.permutation(len(sizes)), -np.frexp(sizes)[1]))
    held = [dict.fromkeys(totals, 0) for _ in shares]
    filled = [0] * len(shares)
    fold_of = np.zeros(len(sizes), int)
    # Else each class is rounded alone, and all may be rounded the same way.
    size_weight = 3 * len(totals) / len(groups) ** 2
    for turn, group in enumerate(in_turn.tolist()):
        own = contents[group].items()
        size = int(sizes[group])
        is_needed = filled.count(0) >= len(sizes) - turn  # by a fold that is empty
        costs = []
        for fold, share in enumerate(shares):
            cost = sum(n * (held[fold][k] + n / 2) / totals[k] ** 2 for k, n in own)
            cost += size_weight * size * (filled[fold] + size / 2)
            if not (is_needed and filled[fold]):
                costs.append((cost / share, fold))
        chosen = min(costs)[1]
        fold_of[group] = chosen
        for kind, count in own:
            held[chosen][kind] += count
            filled[chosen] += count
    return fold_of[groups]


class SplitPart(Subset[Any]):
    """Some samples of a dataset. It passes on what the script asks of that."""

    __getitems__: Any = None  # The dataset's own would give what `collate` cannot take.
    dataset: Any

    @cached_property
    def targets(self) -> Any:
        return np.asarray(self.dataset.targets)[self.indices]

    @cached_property
    def flag(self) -> Any:
        return np.asarray(self.dataset.flag)[self.indices]

    @property
    def use_classes(self) -> Any:
        return self.dataset.use_classes

    @property
    def category_by_label(self) -> Any:
        return self.dataset.category_by_label


def some_of(dataset: Any, indices: Any) -> Any:
    """Datasets that were joined stay apart, since each has annotations of its own."""
    if type(dataset) is not ConcatDataset:
        return SplitPart(dataset, indices.tolist())
    parts = []
    start = 0
    for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
        own = indices[(start <= indices) & (indices < end)]
        parts.append(some_of(part, own - start))
        start = end
    return ConcatDataset(parts)


class Holdout:
    """Splits a dataset by its own `seed`, and in the order of the files' names."""

    def __init__(
        self,
        build: Callable[..., Any],
        fraction: float = 0.0,
        folds: int = 0,
        fold: int = 0,
        seed: int = 0,
        group: Callable[[Any], Any] | None = None,
    ) -> None:
        if folds and fold >= folds:
            sys.exit(f"data.val.fold counts from 0, so {folds} folds have no {fold}.")
        self.build = build
        self.seed = seed
        self.whole = self.built()
        if isinstance(self.whole, IterableDataset) or len(self.whole) < 2:
            sys.exit("`holdout` needs data.train to be an indexed set of samples.")
        self.names = sample_names(self.whole)
        order = sorted(range(len(self.names)), key=self.names.__getitem__)
        self.order = np.array(order or range(len(self.whole)))
        self.is_held_out = self.folds_of(fraction, folds, group) == fold
        if self.is_held_out.all() or not self.is_held_out.any():
            found = f"`holdout` leaves one part of {len(self.whole)} samples empty"
            sys.exit(f"{found}: there are too few samples, files or groups.")

    def built(self, **changes: Any) -> Any:
        """A builder may shuffle, and that must not follow the run's seed either."""
        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.manual_seed(self.seed)
        return self.build(**changes)

    def folds_of(self, fraction: float, folds: int, group: Any) -> Any:
        strata = strata_of(self.whole)[self.order]
        generator = np.random.RandomState(self.seed)
        if not group and len(set(self.names)) == len(self.names):
            return deal_samples(strata, fraction, folds, generator)
        ids = group(self.whole) if group else self.names  # A file stays on one side.
        if len(ids) != len(strata):
            sys.exit(f"data.val.group gave {len(ids)} ids for {len(strata)} samples.")
        numbers: dict[Any, int] = {}
        listed = [plain_id(each) for each in ids]
        groups = [numbers.setdefault(listed[i], len(numbers)) for i in self.order]
        shares = [1 / folds for _ in range(folds)] or [fraction, 1 - fraction]
        return deal_groups(strata, np.array(groups), shares, generator)

    def training_part(self) -> Any:
        return some_of(self.whole, self.order[~self.is_held_out])

    def validation_part(self, **changes: Any) -> Any:
        """It is built again, so that nothing done to the training set reaches it."""
        other = self.built(**changes)
        if len(other) != len(self.whole) or sample_names(other) != self.names:
            sys.exit("With data.val.with, data.train must list the same samples.")
        return some_of(other, self.order[self.is_held_out])
