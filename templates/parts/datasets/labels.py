"""The class names of any dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def classes_of(dataset: Any, target_key: str = "") -> list[str]:
    """The class names of a dataset, or of the first one that it wraps."""
    found = [getattr(dataset, "classes", None), getattr(dataset, "CLASSES", None)]
    if isinstance(description := getattr(dataset, "metainfo", None), Mapping):
        found.append(description.get("classes"))  # mmengine's
    numbers = getattr(getattr(dataset, "reader", None), "class_to_idx", None)  # timm's
    if isinstance(numbers, dict) and sorted(numbers.values()) == [*range(len(numbers))]:
        found.append(sorted(numbers, key=numbers.__getitem__))
    columns = getattr(dataset, "features", None)  # Hugging Face's
    if isinstance(columns, dict):
        chosen = [columns[target_key]] if target_key in columns else columns.values()
        listed = [column.names for column in chosen if hasattr(column, "names")]
        if len(listed) == 1:
            found += listed
    for names in found:
        if isinstance(names, (list, tuple, np.ndarray)):
            return [str(name) for name in names]
    wrapped = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])
    if isinstance(wrapped, list) and wrapped and wrapped[0] is not None:
        return classes_of(wrapped[0], target_key)
    return []


def class_meta(dataset: Any, target_key: str = "") -> dict[str, Any]:
    """What a checkpoint's `meta` says of the classes."""
    classes = classes_of(dataset, target_key)
    return {"CLASSES": classes} if classes else {}


def numbered_alike(joined: Any) -> Any:
    """A split of joined datasets goes by their labels, so those must agree first."""
    share_classes(joined, classes_of(joined))
    return joined


def share_classes(dataset: Any, classes: Sequence[str]) -> None:
    """Number the classes as training did, whatever ids the dataset's own file has."""
    for part in getattr(dataset, "datasets", [dataset]):
        if classes and hasattr(part, "use_classes"):
            part.use_classes(classes)
