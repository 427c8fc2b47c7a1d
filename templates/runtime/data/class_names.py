"""The names of a dataset's classes."""

from typing import Any

import numpy as np

from runtime.slots import has, spec


def classes_of(dataset: Any) -> list[str]:
    """The class names of a dataset, or of the first one that it wraps."""
    found = [getattr(dataset, name, None) for name in ("classes", "CLASSES")]
    if has.mmengine_model:
        found.append(getattr(dataset, "metainfo", {}).get("classes"))
    if isinstance(columns := getattr(dataset, "features", None), dict):  # Hugging Face
        if has.selects_targets:
            if spec.target_key in columns:
                columns = {spec.target_key: columns[spec.target_key]}
        named = [
            column.names for column in columns.values() if hasattr(column, "names")
        ]
        found += named if len(named) == 1 else []
    for names in found:
        if isinstance(names, (list, tuple, np.ndarray)):
            return [str(name) for name in names]
    parts = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])
    inner = parts[0] if isinstance(parts, list) and parts else None
    return [] if inner is None else classes_of(inner)


def plain_facts(value: Any) -> Any:
    """A dataset's description, without the objects that a checkpoint must not hold."""
    value = value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value
    if isinstance(value, dict):
        return {plain_facts(key): plain_facts(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(plain_facts, value))
    return value if type(value) in (bool, int, float, type(None)) else str(value)
