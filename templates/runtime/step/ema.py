"""The `ema` hook."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from runtime.core.names import State
from runtime.slots import has, spec


class MovingAverage:
    """An average of the parameters, in which the momentum weighs the newest value."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.raw: State = {
            name: p for name, p in model.named_parameters() if p.requires_grad
        }
        self.reset()

    def reset(self) -> None:
        self.average = {name: p.detach().clone() for name, p in self.raw.items()}
        self.updates = 0

    @torch.no_grad()
    def update(self) -> None:
        if self.updates % spec.ema_interval == 0:
            warming = (1 + self.updates) / max(spec.ema_warm_up + self.updates, 1)
            averages, values = list(self.average.values()), list(self.raw.values())
            torch._foreach_lerp_(averages, values, min(spec.ema_momentum, warming))
        self.updates += 1

    if has.validates:

        @contextmanager
        def applied(self) -> Iterator[None]:
            """Inside the block, the model has the averaged weights."""
            self.swap()
            try:
                yield
            finally:
                self.swap()

        @torch.no_grad()
        def swap(self) -> None:
            for name, parameter in self.raw.items():
                held = parameter.clone()
                parameter.copy_(self.average[name])
                self.average[name].copy_(held)

    def state(self) -> State:
        """A checkpoint's weights are the average."""
        state = self.model.state_dict()
        names = {id(parameter): name for name, parameter in self.raw.items()}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if id(parameter) in names:
                state[name] = self.average[names[id(parameter)]]
        raw = {name: parameter.detach() for name, parameter in self.raw.items()}
        return {"state_dict": state, "ema": {"raw": raw, "updates": self.updates}}

    @torch.no_grad()
    def restore(self, saved: State) -> None:
        self.reset()  # The model has just been given the average.
        self.updates = saved["updates"]
        for name in self.raw.keys() & saved["raw"].keys():
            self.raw[name].copy_(saved["raw"][name])
