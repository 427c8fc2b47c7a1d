"""An optimizer's state in a checkpoint."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runtime.core.names import State, log
from runtime.slots import has


def optimizer_state(model: nn.Module, optimizer: Optimizer) -> State:
    known = {id(parameter): name for name, parameter in model.named_parameters()}
    names = [known.get(id(p)) for g in optimizer.param_groups for p in g["params"]]
    return optimizer.state_dict() | {"type": type(optimizer).__name__, "names": names}


def matched_by_name(own: State, saved: State) -> dict[int, Any]:
    """The saved states of the parameters that `own` has too, under their new numbers."""
    if saved.get("type") != own["type"]:
        log.warning(f"{own['type']} starts with a fresh state.")
        return {}
    places = {name or index: index for index, name in enumerate(saved["names"])}
    found = {i: places.get(name or i) for i, name in enumerate(own["names"])}
    return {i: saved["state"][old] for i, old in found.items() if old in saved["state"]}


def restore_optimizer(model: nn.Module, optimizer: Optimizer, saved: State) -> None:
    own = optimizer_state(model, optimizer)  # Rates and groups stay this script's.
    own["state"] |= matched_by_name(own, saved)
    if has.own_optimizer:
        del own["type"], own["names"]
    optimizer.load_state_dict(own)
    for parameter, state in optimizer.state.items():
        for key, value in state.items():  # Fused updates assume the parameter's layout.
            is_dense = (
                torch.is_tensor(value) and value.dim() > 1 and not value.is_sparse
            )
            if is_dense and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
