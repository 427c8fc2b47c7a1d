"""The `ema` hook."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from runtime.aliases import State


class MovingAverage:
    """An average of the parameters, in which `momentum` weighs the newest value."""

    def __init__(
        self, model: nn.Module, momentum: float, warm_up: int, interval: int
    ) -> None:
        self.model, self.momentum = model, momentum
        self.warm_up, self.interval = warm_up, interval
        self.raw = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.reset()

    def reset(self) -> None:
        self.average = {name: p.detach().clone() for name, p in self.raw.items()}
        self.updates = 0

    @torch.no_grad()
    def update(self) -> None:
        if self.updates % self.interval == 0:
            warming = (1 + self.updates) / max(self.warm_up + self.updates, 1)
            averages, rate = list(self.average.values()), min(self.momentum, warming)
            torch._foreach_lerp_(averages, list(self.raw.values()), rate)
        self.updates += 1

    @torch.no_grad()
    def swap(self) -> None:
        for name, parameter in self.raw.items():
            held = parameter.clone()
            parameter.copy_(self.average[name])
            self.average[name].copy_(held)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model has the averaged weights."""
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def save(self) -> State:
        state = self.model.state_dict()
        names = {id(parameter): name for name, parameter in self.raw.items()}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if id(parameter) in names:
                state[name] = self.average[names[id(parameter)]]
        raw = {name: parameter.detach() for name, parameter in self.raw.items()}
        return {"state_dict": state, "ema": {"raw": raw, "updates": self.updates}}

    @torch.no_grad()
    def restore(self, checkpoint: State) -> None:
        self.reset()  # The model has just been given the average.
        saved = checkpoint.get("ema", {"raw": {}, "updates": 0})
        self.updates = saved["updates"]
        for name in self.raw.keys() & saved["raw"].keys():
            self.raw[name].copy_(saved["raw"][name])
