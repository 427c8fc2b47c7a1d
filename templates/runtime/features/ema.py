"""The moving average of the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from parts.base.warning import warn_once
from parts.training.buffers import buffers_of, set_buffers
from parts.training.members import lerp_each, parameters_by_name
from parts.training.spectral_norm import fitted_vectors, vector_names
from runtime.core.names import State


def widened(value: Tensor) -> Tensor:
    """A copy to average in. In 16 bits, most updates would be rounded away."""
    return value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)


class MovingAverage:
    """An average of the parameters. `rate` gives the weight of each update's value."""

    def __init__(self, model: nn.Module, rate: Callable[[int], float]) -> None:
        self.model = model
        self.rate = rate
        self.raw = dict(model.named_parameters())
        self.lazy = [name for name, p in self.raw.items() if nn.parameter.is_lazy(p)]
        self.loaded: State = {}  # a checkpoint's average, which the model may round
        self.restart()

    def restart(self) -> None:
        """From the weights that the model has now."""
        self.average: State = {}
        self.updates = 0
        self.follow()

    def follow(self, *names: str) -> None:
        """Take in the parameters that have begun to train, or have got their shape."""
        for name, p in self.raw.items():
            is_due = (p.requires_grad or name in names) and not nn.parameter.is_lazy(p)
            if is_due and name not in self.average:
                self.average[name] = widened(p)

    @torch.no_grad()
    def update(self) -> None:
        if self.updates == 0:  # Resumed or not, lazy parameters join here.
            self.average = {n: a for n, a in self.average.items() if n not in self.lazy}
            self.loaded = {}
            self.follow()
        if rate := self.rate(self.updates):
            self.blend(rate)
        self.updates += 1

    def blend(self, rate: float) -> None:
        values = [self.raw[name].to(a.dtype) for name, a in self.average.items()]
        lerp_each(list(self.average.values()), values, rate)

    @torch.no_grad()
    def assign(self, values: State) -> None:
        for name in self.average.keys() & values.keys():
            self.raw[name].copy_(values[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model has the averaged weights."""
        trained = {name: self.raw[name].detach().clone() for name in self.average}
        fitted = self.fitted_vectors()
        live = {name: self.model.get_buffer(name).clone() for name in fitted}
        self.assign(self.average)
        set_buffers(self.model, fitted)
        try:
            yield
        finally:
            self.assign(trained)
            set_buffers(self.model, live)

    def fitted_vectors(self) -> State:
        return fitted_vectors(self.model, self.average)

    def averaged_weights(self) -> State:
        weights = self.model.state_dict()
        averages = {id(self.raw[name]): value for name, value in self.average.items()}
        for name, parameter in parameters_by_name(self.model).items():
            if id(parameter) in averages:
                weights[name] = averages[id(parameter)]
        weights.update(self.fitted_vectors())
        return weights

    def averaged_model(self) -> nn.Module:
        """Once training has ended, the model takes the average for good."""
        self.model.load_state_dict(self.averaged_weights())
        return self.model

    def state_dict(self) -> State:
        """The trained weights, since a checkpoint's own are the average."""
        raw = {name: self.raw[name].detach() for name in self.average}
        raw |= {name: self.model.get_buffer(name) for name in vector_names(self.model)}
        return {"raw": raw, "updates": self.updates}

    def load_state_dict(self, state: State) -> None:
        """It follows that of `AveragedWeights`."""
        self.updates = state["updates"]
        self.follow(*state["raw"])
        for name, average in self.average.items():
            average.copy_(self.loaded[name])
        self.assign(state["raw"])
        vectors = state["raw"].keys() & vector_names(self.model)
        set_buffers(self.model, {name: state["raw"][name] for name in vectors})
        self.loaded = {}


def warn_if_start_remains(ema: MovingAverage, updates: int) -> None:
    remaining = 1.0
    for update in range(updates):
        remaining *= 1 - ema.rate(update)
        if remaining < 0.1:
            return
    warn_once(
        f"At the end, `ema` will still be {remaining:.0%} the weights that the run began "
        "with. Raise its `momentum`, or leave that out."
    )


class MovingAverageWithBuffers(MovingAverage):
    """Also averages the floating-point buffers, but for masks that hold infinities."""

    def restart(self) -> None:
        super().restart()
        buffers = buffers_of(self.model)
        vectors = vector_names(self.model)
        self.buffers = {
            name: widened(buffer)
            for name, buffer in buffers.items()
            if buffer.is_floating_point() and not buffer.is_sparse
            if buffer.isfinite().all() and name not in vectors
        }
        named = self.model.named_buffers()
        lazy = [name for name, buffer in named if nn.parameter.is_lazy(buffer)]
        self.buffer_names = [*self.buffers, *lazy]

    def blend(self, rate: float) -> None:
        super().blend(rate)
        averages = []
        values = []
        for name in self.buffer_names:
            value = self.model.get_buffer(name)  # A module may replace or reshape it.
            if name in self.buffers and self.buffers[name].shape == value.shape:
                averages.append(self.buffers[name])
                values.append(value.to(self.buffers[name].dtype))
            else:
                self.buffers[name] = widened(value)
        if averages:
            lerp_each(averages, values, rate)

    @contextmanager
    def applied(self) -> Iterator[None]:
        live = buffers_of(self.model)
        set_buffers(self.model, self.buffers)
        try:
            with super().applied():
                yield
        finally:
            set_buffers(self.model, live)

    def averaged_weights(self) -> State:
        weights = super().averaged_weights()
        weights.update(self.buffers)
        return weights

    def state_dict(self) -> State:
        state = super().state_dict()
        state["raw"] |= {name: self.model.get_buffer(name) for name in self.buffers}
        return state

    def load_state_dict(self, state: State) -> None:
        for name, average in self.buffers.items():
            average.copy_(self.loaded[name])
        super().load_state_dict(state)
        live = state["raw"]
        set_buffers(
            self.model, {name: live[name] for name in self.buffers.keys() & live}
        )


@dataclass
class AveragedWeights:
    """A checkpoint's weights are the average, since that is what evaluation scores."""

    ema: MovingAverage

    def state_dict(self) -> State:
        return self.ema.averaged_weights()

    def load_state_dict(self, weights: State) -> None:
        self.ema.model.load_state_dict(weights)
        self.ema.restart()
        self.ema.loaded = weights
