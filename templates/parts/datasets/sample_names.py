"""What a dataset calls its samples, found without loading any."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from parts.base.warning import warn_once


def name_in(entry: Any) -> str:
    """An entry's file, or else its first text. Empty if it has neither."""
    if isinstance(entry, Mapping):
        entry = list(entry.values())
    fields = entry if isinstance(entry, (tuple, list)) else [entry]
    paths = (getattr(field, "path", field) for field in fields)
    texts = [str(path) for path in paths if isinstance(path, (str, os.PathLike))]
    return max(texts, key=lambda text: "." in text, default="")


def listings_of(dataset: Any) -> Iterator[Any]:
    """Its attributes, and the columns of its tables, that have an entry a sample."""
    owner = getattr(dataset, "reader", dataset)  # as in timm
    for value in getattr(owner, "__dict__", {}).values():
        is_table = hasattr(value, "iloc") and hasattr(value, "columns")  # of pandas
        columns = [value[name] for name in value.columns] if is_table else [value]
        for entries in columns:
            is_array = isinstance(entries, np.ndarray) or hasattr(entries, "iloc")
            is_row = isinstance(entries, (list, tuple)) or (is_array and entries.ndim)
            if is_row and len(entries) == len(dataset):
                yield entries


def sample_names(dataset: Any) -> list[str]:
    """Each sample's file or id, if the dataset keeps a list of them."""
    if isinstance(dataset, ConcatDataset):
        names = [name for part in dataset.datasets for name in sample_names(part)]
        return names if len(names) == len(dataset) else []
    if isinstance(dataset, Subset):
        whole = sample_names(dataset.dataset)
        return [whole[index] for index in dataset.indices] if whole else []
    found = []
    for entries in listings_of(dataset):
        if not all(map(name_in, entries[:100])):
            continue
        names = [name_in(entry) for entry in entries]
        are_files = all("." in name for name in names)
        distinct = len(set(names))
        if are_files or distinct == len(names):  # Other texts may be labels.
            found.append((distinct, are_files, names))
    return max(found, key=lambda listing: listing[:2])[2] if found else []


def require_other_files(train_set: Any, dataset: Any, key: str) -> None:
    """To score only training images is a choice. To score some among others is a leak."""
    own = {os.path.abspath(name) for name in sample_names(dataset)}
    shared = sorted(own.intersection(map(os.path.abspath, sample_names(train_set))))
    if shared and len(shared) < len(own):
        found = f"{len(shared)} of the {len(own)} images of {key} are in data.train too"
        sys.exit(f"{found}, such as {shared[0]}. Take them out of one of the two.")
    if shared:
        warn_once(f"All images of {key} are in data.train too.")
