"""Schedules as pure functions of the position. They need no torch."""

import math
import sys
from collections.abc import Callable, Sequence

Curve = Callable[[float, float, float], float]


def cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def linear(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction


def flat_cosine(
    start: float, end: float, position: int, length: int, flat: float
) -> float:
    bend = round(length * flat)
    if position < bend:
        return start
    return cosine(start, end, (position - bend) / (length - bend))


def cooled_cosine(
    start: float, end: float, position: int, length: int, cooling: int, ratio: float
) -> float:
    if length <= cooling:
        sys.exit(f"`cool_down_time` is {cooling}, but the run has {length}.")
    if position > length - cooling:
        return end * ratio
    return cosine(start, end, position / (length - cooling))


def yolox(
    start: float,
    end: float,
    position: int,
    length: int,
    rise: int,
    ratio: float,
    flat: int,
) -> float:
    done = position + 1
    if done <= rise:
        return start * ratio * (done / rise) ** 2
    if done >= length - flat:
        return end
    return cosine(start, end, (done - rise) / (length - flat - rise))


def cosine_restart(
    start: float,
    end: float,
    position: int,
    length: int,
    periods: Sequence[int],
    weights: Sequence[float],
) -> float:
    if sum(periods) < length:
        sys.exit(f"`periods` add up to {sum(periods)}, but the run has {length}.")
    index = 0
    while position >= periods[index]:
        position -= periods[index]
        index += 1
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
    rise = int(rise_share * period)
    fade = gamma**cycle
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
        sys.exit(f"`total_steps` is {length}, which is shorter than the run.")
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
