"""The `ema` hook."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from runtime.core.buffers import buffers_of, set_buffers
from runtime.core.names import State
from runtime.core.world import world
from runtime.slots import has, spec


def widened(value: Tensor) -> Tensor:
    """A copy to average in. In 16 bits, most updates would be rounded away."""
    return value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)


class BufferAverage:
    """An average of the floating-point buffers, but for masks that hold infinities."""

    def __init__(self, model: nn.Module) -> None:
        self.model, saved = model, model.state_dict()
        self.names = {
            name
            for name, b in model.named_buffers(remove_duplicate=False)
            if name in saved and b.is_floating_point() and not b.is_sparse
            if nn.parameter.is_lazy(b) or b.isfinite().all()
        }
        self.average: State = {}
        self.start_at({})

    def start_at(self, values: State) -> None:
        for name in sorted(self.names):
            if not nn.parameter.is_lazy(buffer := self.model.get_buffer(name)):
                self.average[name] = widened(values.get(name, buffer).to(buffer.device))

    def update(self, rate: float) -> None:
        # A module may replace a buffer, or give it a new shape.
        for name in self.names:
            value, average = self.model.get_buffer(name), self.average.get(name)
            if average is None or average.shape != value.shape:
                self.average[name] = widened(value)
            else:
                average.lerp_(value.to(average.dtype), rate)


class MovingAverage:
    """An average of the parameters, in which the momentum weighs the newest value."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.raw = model, dict(model.named_parameters())
        self.average: State = {}
        self.lazy = [name for name, p in self.raw.items() if nn.parameter.is_lazy(p)]
        self.updates = 0
        self.follow()
        if has.ema_buffers:
            self.buffers = BufferAverage(model)

    def follow(self, *names: str) -> None:
        """Take in the parameters that have begun to train, or have got their shape."""
        for name, p in self.raw.items():
            is_due = (p.requires_grad or name in names) and not nn.parameter.is_lazy(p)
            if is_due and name not in self.average:
                self.average[name] = widened(p)

    def rate(self) -> float:
        """The weight of the newest value in this update."""
        step = self.updates + 1 - spec.ema_copies if has.ema_copies else self.updates
        if has.ema_copies:
            if step <= 0:
                return 1.0
        if step % spec.ema_interval:
            return 0.0
        if has.ema_falls_exponentially:
            fading = math.exp(-(1 + step) / spec.ema_gamma)
            return float(spec.ema_momentum + (1 - spec.ema_momentum) * fading)
        elif has.ema_ramp:
            falling = spec.ema_gamma / (spec.ema_gamma + step)
            return float(max(spec.ema_momentum, falling))
        else:
            warming = (1 + step) / max(spec.ema_warm_up + step, 1)
            return float(min(spec.ema_momentum, warming))

    @torch.no_grad()
    def update(self) -> None:
        if self.updates == 0:  # Resumed or not, lazy parameters join here.
            self.average = {n: a for n, a in self.average.items() if n not in self.lazy}
            self.follow()
        if rate := self.rate():
            values = [self.raw[name].to(a.dtype) for name, a in self.average.items()]
            torch._foreach_lerp_(list(self.average.values()), values, rate)
            if has.ema_buffers:
                self.buffers.update(rate)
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
            if has.ema_buffers:
                live = buffers_of(self.model)
                set_buffers(self.model, self.buffers.average)
            try:
                yield
            finally:
                self.assign(trained)
                if has.ema_buffers:
                    set_buffers(self.model, live)

    def state(self) -> State:
        """A checkpoint's weights are the average."""
        state = self.model.state_dict()
        averages = {id(self.raw[name]): value for name, value in self.average.items()}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if id(parameter) in averages:
                state[name] = averages[id(parameter)]
        raw = {name: self.raw[name].detach() for name in self.average}
        if has.ema_buffers:
            raw |= {name: state[name] for name in self.buffers.average}
            state.update(self.buffers.average)
        return {"state_dict": state, "ema": {"raw": raw, "updates": self.updates}}

    def restore(self, checkpoint: State) -> None:
        """The model has just been given the checkpoint's weights."""
        saved = checkpoint.get("ema", {"raw": {}, "updates": 0})
        self.average, self.updates = {}, saved["updates"]
        self.follow(*saved["raw"])
        for name in self.average.keys() & saved["raw"].keys():
            self.average[name].copy_(checkpoint["state_dict"][name])  # not rounded
        self.assign(saved["raw"])
        if has.ema_buffers:
            self.buffers.start_at(checkpoint.get("state_dict", {}))
            ranks = checkpoint.get("rank_buffers", [{}])
            live = saved["raw"] | ranks[world.rank % len(ranks)]
            set_buffers(self.model, {n: live[n] for n in self.buffers.names & {*live}})
