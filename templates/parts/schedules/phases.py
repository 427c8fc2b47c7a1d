"""Schedules in phases, each of which changes what the others left, as in mmengine."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from parts.schedules.policies import cosine, linear, one_cycle


@dataclass(frozen=True)
class Phase:
    """Changes the value at each of its steps, from `begin` until before `end`."""

    rule: Callable[..., float]  # of (value, base, step, steps, *options)
    begin: int
    end: int
    stride: int  # iterations per step
    options: tuple[Any, ...] = ()

    def after(self, value: float, base: float, position: int) -> float:
        step, within = divmod(position, self.stride)
        if within or not self.begin <= step < self.end:
            return value
        steps = self.end - self.begin
        return self.rule(value, base, step - self.begin, steps, *self.options)


PHASES_REACHED = dict[str, tuple[int, float]]()


def chain_phases(base: float, position: int, *phases: Phase) -> float:
    """Each phase builds on what the others left, so the run so far is replayed."""
    key = repr((base, phases))
    reached, value = PHASES_REACHED.get(key, (-1, base))
    if reached > position:
        reached = -1
        value = base
    epochs_last = sorted(phases, key=lambda phase: phase.stride)
    for passed in range(reached + 1, position + 1):
        in_order = epochs_last if passed else phases
        for phase in in_order:
            value = phase.after(value, base, passed)
    PHASES_REACHED[key] = position, value
    return value


def constant_phase(
    value: float, _: float, step: int, steps: int, factor: float
) -> float:
    if step == 0:
        return value * factor
    return value / factor if step == steps - 1 else value


def linear_phase(
    value: float, _: float, step: int, steps: int, first: float, last: float
) -> float:
    if step == 0:
        return value * first
    before, now = (linear(first, last, n / (steps - 1)) for n in (step - 1, step))
    return value * now / before


def quadratic_phase(value: float, base: float, step: int, steps: int) -> float:
    return (value if step else 0) + base * (2 * step + 1) / steps**2


def step_phase(
    value: float, _: float, step: int, _steps: int, at: Any, gamma: float, unit: int
) -> float:
    """`at` holds milestones or a regular distance, counted in `unit` steps."""
    count, within = divmod(step, unit)
    times = at.count(count) if isinstance(at, list) else count > 0 and count % at == 0
    return value if within else value * math.pow(gamma, times)


def exp_phase(value: float, _: float, step: int, _steps: int, gamma: float) -> float:
    return value * gamma if step else value


def poly_phase(
    value: float, _: float, step: int, steps: int, power: float, end: float
) -> float:
    kept = math.pow(1 - 1 / (steps - step), power) if step else 1
    return end + (value - end) * kept


def cosine_phase(
    value: float, base: float, step: int, steps: int, end: float, period: float = 0
) -> float:
    if step == 0:
        return value
    period = period or steps
    before, now = (cosine(1, 0, n / period) for n in (step - 1, step))
    if (step - 1) % (2 * period) == period:  # From the very bottom, no factor leads up.
        return value + (base - end) * now
    return end + (value - end) * now / before


def one_cycle_phase(
    _: float,
    _base: float,
    step: int,
    steps: int,
    curve: Any,
    period: int,
    *shape: float,
) -> float:
    """`shape` is the first leg's share, and then the levels to pass through."""
    return one_cycle(curve, step, period or steps, *shape)
