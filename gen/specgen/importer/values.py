"""A config's Python values as a spec writes them."""

import os
import re
from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, brief

NUMERIC_KEYS = ("optimizer", "optimizers", "lr_schedule", "momentum_schedule")
EXPONENT = re.compile(r"\d+(\.\d*)?[eE][-+]?\d+")


def as_data(value: Any, key: str, draft: Draft, keep_tuples: bool = True) -> Any:
    """Tuples stay tuples for the user's code, which often tells them from lists."""
    if isinstance(value, Mapping):
        return {k: as_data(v, key, draft, keep_tuples) for k, v in value.items()}
    if isinstance(value, (list, tuple, range)):
        items = [as_data(item, key, draft, keep_tuples) for item in value]
        return {"_tuple_": items} if keep_tuples and type(value) is tuple else items
    if isinstance(value, str) and key in NUMERIC_KEYS and EXPONENT.fullmatch(value):
        return float(value)  # mmengine's YAML reader takes `1e-3` for text.
    if isinstance(value, (str, os.PathLike)):
        return str(value).replace("${", "$${")
    if hasattr(value, "tolist") and not isinstance(value, type):
        return as_data(value.tolist(), key, draft, keep_tuples)
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if isinstance(value, (set, frozenset)):
        members = as_data(sorted(value, key=repr), key, draft)
        return {"_target_": "builtins.set", "_args_": [members]}
    if isinstance(value, type) and value.__module__ != "__main__":
        return {"_ref_": f"{value.__module__}:{value.__qualname__}"}
    draft.todo(key, f"YAML cannot hold {brief(value)}, so it is `null` here")
    return None


def as_setting(value: Any, key: str, draft: Draft) -> Any:
    """A value for one of the spec's own keys."""
    return as_data(value, key, draft, keep_tuples=False)
