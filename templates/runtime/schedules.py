"""Schedules as pure functions of the position. They need no torch."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from runtime.errors import RunError

Curve = Callable[[float, float, float], float]


def cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def linear(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction


def steps_passed(position: int, milestones: Sequence[int]) -> int:
    return bisect.bisect_right(milestones, position)


def flat_cosine(
    start: float, end: float, position: int, length: int, flat: float
) -> float:
    bend = round(length * flat)
    if position < bend:
        return start
    return cosine(start, end, (position - bend) / (length - bend))


def cosine_restart(
    start: float,
    end: float,
    position: int,
    length: int,
    periods: Sequence[int],
    weights: Sequence[float],
) -> float:
    if sum(periods) < length:
        raise RunError(f"`periods` add up to {sum(periods)}, but the run has {length}.")
    index = 0
    while position >= periods[index]:
        position, index = position - periods[index], index + 1
    return end + weights[index] * cosine(start - end, 0, position / periods[index])


def cyclic(
    curve: Curve,
    position: int,
    length: int,
    ratios: Sequence[float],
    cycles: int,
    rise_share: float,
    gamma: float,
) -> float:
    """A factor that goes from 1 to `ratios[0]` and on to `ratios[1]` in each cycle."""
    period = max(length // cycles, 1)
    cycle, position = divmod(position, period)
    rise, fade = int(rise_share * period), gamma**cycle
    peak = linear(1, ratios[0], fade)
    if position < rise:
        return curve(1, peak, position / rise)
    if rise == 0:  # mmcv then fades the last ratio instead of the first.
        return curve(ratios[0], linear(1, ratios[1], fade), position / period)
    return curve(peak, ratios[1], (position - rise) / (period - rise))


def one_cycle(
    curve: Curve, position: int, length: int, rise_share: float, *levels: float
) -> float:
    """Pass through `levels`. Each leg but the last takes `rise_share` of the run."""
    if length <= position:
        raise RunError(f"`total_steps` is {length}, which is shorter than the run.")
    rise = rise_share * length - 1
    marks = [leg * rise for leg in range(len(levels) - 1)] + [length - 1]
    leg = next(leg for leg, end in enumerate(marks[1:]) if position <= end)
    span = marks[leg + 1] - marks[leg]
    return curve(
        levels[leg], levels[leg + 1], (position - marks[leg]) / span if span else 1
    )


def constant_warmup(iteration: int, length: int, ratio: float) -> float:
    return ratio if iteration < length else 1.0


def linear_warmup(iteration: int, length: int, ratio: float) -> float:
    return ratio + (1 - ratio) * iteration / length if iteration < length else 1.0


def exp_warmup(iteration: int, length: int, ratio: float) -> float:
    return math.pow(ratio, 1 - iteration / length) if iteration < length else 1.0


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
        reached, value = -1, base
    epochs_last = sorted(phases, key=lambda phase: phase.stride)
    for passed in range(reached + 1, position + 1):
        for phase in epochs_last if passed else phases:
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
