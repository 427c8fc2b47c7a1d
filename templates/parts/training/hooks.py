"""The state of a user's hooks."""

from collections.abc import Iterable
from typing import Any

import torch


def stateful_hooks(hooks: Iterable[Any]) -> dict[str, Any]:
    """The hooks with a state, under names that survive adding other hooks."""
    named: dict[str, Any] = {}
    for hook in hooks:
        if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
            twins = sum(type(hook) is type(other) for other in named.values())
            named[f"{type(hook).__name__}.{twins}"] = hook
    return named


def placement_of(state: Any) -> Any:
    """The same nesting, with True for each tensor that is not on the CPU."""
    if not isinstance(state, (dict, list, tuple)):
        return torch.is_tensor(state) and state.device.type != "cpu"
    items = state.items() if isinstance(state, dict) else enumerate(state)
    return {key: found for key, item in items if (found := placement_of(item))}


def placed(state: Any, placement: Any, device: Any) -> Any:
    """With the tensors that `placement_of` has marked on `device`."""
    if placement is True:
        return state.to(device)
    changed = list(state) if isinstance(state, tuple) else state
    for key, inner in placement.items():
        changed[key] = placed(state[key], inner, device)
    return tuple(changed) if isinstance(state, tuple) else changed
