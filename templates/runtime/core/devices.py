"""Moving things between devices."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in any nesting of lists, tuples and mappings."""
    if isinstance(value, (Tensor, nn.Module)):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, (list, tuple)):
        items = [to_device(item, device) for item in value]
        return getattr(value, "_make", type(value))(items)  # _make: a named tuple
    if isinstance(value, Mapping):
        value = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, item in list(value.items()):
            value[key] = to_device(item, device)
    return value


def to_cpu(value: Any) -> Any:
    return to_device(value, torch.device("cpu"))
