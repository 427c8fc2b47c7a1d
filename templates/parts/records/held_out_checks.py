"""A label means the same in every dataset, and validation data is not the training data."""

import random
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from parts.base.warning import warn_once
from parts.datasets.labels import classes_of


def require_classes(
    classes: Sequence[str],
    dataset: Any,
    key: str,
    names_of: Callable[[Any], list[str]] = classes_of,
) -> None:
    """An image folder that lacks one class, for one, numbers the others differently."""
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            require_classes(classes, part, key, names_of)
    elif type(dataset) is Subset and not hasattr(dataset, "classes"):
        require_classes(classes, dataset.dataset, key, names_of)
    elif getattr(dataset, "target_transform", None) is None:  # It may renumber them.
        for trained, own in zip(classes, names_of(dataset), strict=False):
            if str(trained) != own:
                found = (
                    f"In {key}, {own!r} has the label that training gives {trained!r}"
                )
                sys.exit(f"{found}. Give both the same classes, in the same order.")


def content_of(sample: Any) -> bytes:
    """Of its tensors, arrays and images."""
    if isinstance(sample, Mapping):
        sample = list(sample.values())
    if isinstance(sample, (list, tuple)):
        return b"".join(map(content_of, sample))
    if isinstance(sample, Tensor):
        sample = sample.detach().cpu().to_dense().double().numpy()
    return sample.tobytes() if hasattr(sample, "tobytes") else b""


def next_random_numbers() -> list[float]:
    return [random.random(), np.random.random(), torch.rand(()).item()]


def require_held_out(
    dataset: Any, key: str, seeded: Callable[..., Any], train_set: Callable[[], Any]
) -> None:
    """It has just been built, with the training set's seed, as `random_split` needs."""
    if next_random_numbers() == seeded(next_random_numbers):
        return  # Its builder has drawn nothing.
    both = [dataset, seeded(train_set)]
    if any(isinstance(each, IterableDataset) for each in both):
        return
    first = range(min(8, *map(len, both)))
    own, trained = ([content_of(each[index]) for index in first] for each in both)
    if own == trained and len(set(own)) > 1:
        sys.exit(
            f"{key} draws the samples of data.train. Give it a generator of its own."
        )


def require_unaugmented(dataset: Any, is_chosen: bool) -> None:
    """A holdout has the training set's transform, unless the spec has chosen another."""
    places = range(0, len(dataset), max(len(dataset) // 16, 1))
    if any(content_of(dataset[i]) != content_of(dataset[i]) for i in places):
        found = "The samples of data.val are augmented: they differ from load to load."
        if not is_chosen:
            sys.exit(f"{found} Give it a transform of its own, in `data.val.with`.")
        warn_once(found)


def describe_further_sets(sets: Mapping[str, Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for name, dataset in sets.items():
        facts[f"classes of data.val_sets.{name}"] = classes_of(dataset)
        if not isinstance(dataset, IterableDataset):
            facts[f"samples in data.val_sets.{name}"] = len(dataset)
    return facts
