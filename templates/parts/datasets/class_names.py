"""The names of a detection dataset's classes."""

from collections.abc import Sequence
from typing import Any


def without_background(classes: Sequence[Any]) -> list[str]:
    """A list that opens with the background counts from label 0."""
    names = [str(name) for name in classes]
    return names[1:] if names and names[0].strip("_").lower() == "background" else names


def with_background(names: list[str]) -> list[str]:
    """A list that `without_background` turns into `names`, whatever the first one is."""
    return names if without_background(names) == names else ["__background__", *names]


def class_names(dataset: Any) -> list[str]:
    """The names of labels 1, 2 ... of a dataset, or of the first one that it wraps."""
    if hasattr(dataset, "classes"):
        return without_background(dataset.classes)
    inner = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])[0]
    return [] if inner is None else class_names(inner)
