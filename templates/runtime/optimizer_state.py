"""An optimizer's state in a checkpoint."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runtime.aliases import State
from runtime.errors import log
from runtime.optimizers import parameters_of


@dataclass
class OptimizerState:
    """Restores by parameter name, and leaves rates and grouping to this script."""

    model: nn.Module
    optimizer: Optimizer

    def names(self) -> list[str | None]:
        names = {id(p): name for name, p in self.model.named_parameters()}
        return [names.get(id(p)) for p in parameters_of(self.optimizer)]

    def save(self) -> State:
        labels = {"type": type(self.optimizer).__name__, "names": self.names()}
        return {"optimizer": self.optimizer.state_dict() | labels}

    def restore(self, checkpoint: State) -> None:
        saved, state = checkpoint.get("optimizer", {}), self.optimizer.state_dict()
        if saved.get("type") != type(self.optimizer).__name__:
            log.warning(f"{type(self.optimizer).__name__} starts with a fresh state.")
            return
        places = {name or index: index for index, name in enumerate(saved["names"])}
        for index, name in enumerate(self.names()):
            if (place := places.get(name or index)) in saved["state"]:
                state["state"][index] = saved["state"][place]
        self.optimizer.load_state_dict(state)


@dataclass
class OptimizerStates:
    """Several optimizers, saved by name."""

    model: nn.Module
    optimizers: dict[str, Optimizer]

    def save(self) -> State:
        states = {
            name: OptimizerState(self.model, optimizer).save()["optimizer"]
            for name, optimizer in self.optimizers.items()
        }
        return {"optimizer": states}

    def restore(self, checkpoint: State) -> None:
        for name, optimizer in self.optimizers.items():
            saved = checkpoint.get("optimizer", {}).get(name, {})
            OptimizerState(self.model, optimizer).restore({"optimizer": saved})


def match_memory_format(optimizer: Optimizer) -> None:
    """Fused updates assume that a state is laid out like its parameter."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def keep_optimizer(checkpoint: State, wanted: bool) -> State:
    return checkpoint if wanted else checkpoint | {"optimizer": {}}
