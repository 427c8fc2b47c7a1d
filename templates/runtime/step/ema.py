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
        self.model, self.raw = model, dict(model.named_parameters())
        self.average: State = {}
        self.lazy = [name for name, p in self.raw.items() if nn.parameter.is_lazy(p)]
        self.updates = 0
        self.follow()

    def follow(self, *names: str) -> None:
        """Take in the parameters that have begun to train, or have got their shape."""
        for name, p in self.raw.items():
            is_due = (p.requires_grad or name in names) and not nn.parameter.is_lazy(p)
            if is_due and name not in self.average:
                # In 16 bits, most updates would be rounded away.
                dtype = torch.promote_types(p.dtype, torch.float32)
                self.average[name] = p.detach().to(dtype, copy=True)

    @torch.no_grad()
    def update(self) -> None:
        if self.updates == 0:  # Resumed or not, lazy parameters join here.
            self.average = {n: a for n, a in self.average.items() if n not in self.lazy}
            self.follow()
        if self.updates % spec.ema_interval == 0:
            warming = (1 + self.updates) / max(spec.ema_warm_up + self.updates, 1)
            values = [self.raw[name].to(a.dtype) for name, a in self.average.items()]
            rate = min(spec.ema_momentum, warming)
            torch._foreach_lerp_(list(self.average.values()), values, rate)
        self.updates += 1

    @torch.no_grad()
    def assign(self, values: State) -> None:
        for name in self.average.keys() & values.keys():
            self.raw[name].copy_(values[name])

    if has.validates:

        @contextmanager
        def applied(self) -> Iterator[None]:
            """Inside the block, the model has the averaged weights."""
            trained = {name: self.raw[name].detach().clone() for name in self.average}
            self.assign(self.average)
            try:
                yield
            finally:
                self.assign(trained)

    def state(self) -> State:
        """A checkpoint's weights are the average."""
        state = self.model.state_dict()
        averages = {id(self.raw[name]): value for name, value in self.average.items()}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if id(parameter) in averages:
                state[name] = averages[id(parameter)]
        raw = {name: self.raw[name].detach() for name in self.average}
        return {"state_dict": state, "ema": {"raw": raw, "updates": self.updates}}

    def restore(self, checkpoint: State) -> None:
        """The model has just been given the checkpoint's weights."""
        saved = checkpoint.get("ema", {"raw": {}, "updates": 0})
        self.average, self.updates = {}, saved["updates"]
        self.follow(*saved["raw"])
        for name in self.average.keys() & saved["raw"].keys():
            self.average[name].copy_(checkpoint["state_dict"][name])  # not rounded
        self.assign(saved["raw"])
