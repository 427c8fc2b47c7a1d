"""The names of a dataset's classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.core.names import State


def label_columns(dataset: Any, target_key: str) -> list[Any]:
    """The class names in each label column of a Hugging Face dataset."""
    columns = getattr(dataset, "features", None)
    if not isinstance(columns, dict):
        return []
    chosen = [columns[target_key]] if target_key in columns else columns.values()
    return [column.names for column in chosen if hasattr(column, "names")]


def classes_of(dataset: Any, target_key: str = "") -> list[str]:
    """The class names of a dataset, or of the first one that it wraps."""
    found = [getattr(dataset, "classes", None), getattr(dataset, "CLASSES", None)]
    description = getattr(dataset, "metainfo", None)  # mmengine's
    if isinstance(description, Mapping):
        found.append(description.get("classes"))
    columns = label_columns(dataset, target_key)
    if len(columns) == 1:
        found += columns
    for names in found:
        if isinstance(names, (list, tuple, np.ndarray)):
            return [str(name) for name in names]
    wrapped = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])
    if isinstance(wrapped, list) and wrapped and wrapped[0] is not None:
        return classes_of(wrapped[0], target_key)
    return []


def class_meta(dataset: Any, target_key: str = "") -> State:
    """What a checkpoint's `meta` says of the classes."""
    classes = classes_of(dataset, target_key)
    return {"CLASSES": classes} if classes else {}
