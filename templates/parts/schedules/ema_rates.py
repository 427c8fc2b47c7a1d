"""The weight of the newest value in a moving average, after so many updates."""

import math
from collections.abc import Callable


def warmed_rate(momentum: float, warm_up: int, updates: int) -> float:
    return min(momentum, (1 + updates) / max(warm_up + updates, 1))


def falling_rate(momentum: float, gamma: float, updates: int) -> float:
    return max(momentum, gamma / (gamma + updates))


def fading_rate(momentum: float, gamma: float, updates: int) -> float:
    return momentum + (1 - momentum) * math.exp(-(1 + updates) / gamma)


def spaced_rate(
    rate: Callable[[int], float],
    updates: int,
    interval: int = 1,
    copies: int | None = None,
) -> float:
    """The first `copies` updates copy the weights. Then one in each `interval` counts."""
    if copies is not None:
        updates -= copies - 1
        if updates <= 0:
            return 1.0
    return 0.0 if updates % interval else rate(updates)


def quickly_falling_rate(momentum: float, updates: int) -> float:
    """As timm's warm-up. It soon forgets the first weights, however short the run is."""
    return float(max(momentum, (1 + updates) ** (-2 / 3)))
