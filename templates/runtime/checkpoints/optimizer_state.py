"""An optimizer's state in a checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runtime.core.names import State, log


def matched_by_name(saved: State, names: list[str | None]) -> dict[int, Any]:
    """The saved states of the parameters with these names, under their new numbers."""
    places = {name or index: index for index, name in enumerate(saved["names"])}
    found = {index: places.get(name or index) for index, name in enumerate(names)}
    return {i: saved["state"][old] for i, old in found.items() if old in saved["state"]}


def take_scheduled_values(group: State, saved: State) -> None:
    """They are set before each step, but a resumed run may save before it takes one."""
    if "initial_lr" in saved and saved["initial_lr"] == group.get("lr"):
        group.update(lr=saved["lr"], initial_lr=saved["initial_lr"])
    if "initial_momentum" in saved:
        keys = saved.keys() & {"initial_momentum", "momentum", "betas"}
        group.update({key: saved[key] for key in keys})


def match_layouts(optimizer: Optimizer) -> None:
    """Fused updates assume that a state is laid out in memory as its parameter is."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_dense = torch.is_tensor(value) and not value.is_sparse
            if is_dense and value.dim() > 1 and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


@dataclass
class OptimizerState:
    """Each parameter's state is found by its name. The groups stay this script's."""

    model: nn.Module
    optimizer: Optimizer

    def parameter_names(self) -> list[str | None]:
        known = {
            id(parameter): name for name, parameter in self.model.named_parameters()
        }
        groups = self.optimizer.param_groups
        return [known.get(id(p)) for group in groups for p in group["params"]]

    def state_dict(self) -> State:
        labels = {
            "type": type(self.optimizer).__name__,
            "names": self.parameter_names(),
        }
        return self.optimizer.state_dict() | labels

    def load_state_dict(self, saved: State) -> None:
        kind = type(self.optimizer).__name__
        if saved.get("type") != kind:
            log.warning(f"{kind} starts with a fresh state.")
            return
        own = self.optimizer.state_dict()
        own["state"] |= matched_by_name(saved, self.parameter_names())
        self.optimizer.load_state_dict(own)
        match_layouts(self.optimizer)
        for group, values in zip(
            self.optimizer.param_groups, saved.get("param_groups", [])
        ):
            take_scheduled_values(group, values)


@dataclass
class OptimizerStates:
    """Those of several optimizers, by their names."""

    model: nn.Module
    optimizer: dict[str, Optimizer]

    def state_dict(self) -> State:
        named = self.optimizer.items()
        return {
            name: OptimizerState(self.model, own).state_dict() for name, own in named
        }

    def load_state_dict(self, saved: State) -> None:
        for name, own in self.optimizer.items():
            OptimizerState(self.model, own).load_state_dict(saved.get(name, {}))


def each_optimizer(saved: State) -> list[State]:
    """The states in a checkpoint's `optimizer`, be it of one or of several."""
    return [saved] if "state" in saved else list(saved.values())
