"""Running means, by name."""

from collections.abc import Mapping
from typing import Any

from runtime.world import world


class Means:
    """Weighted means by name. Not every batch or rank needs to give every name."""

    def __init__(self) -> None:
        self.totals: dict[str, tuple[float, float]] = {}

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        weight = weight and float(values.get("num_samples", weight))
        for name, value in values.items():
            if name != "num_samples" and weight:
                total, count = self.totals.get(name, (0.0, 0.0))
                self.totals[name] = (total + float(value) * weight, count + weight)

    def result(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.totals.items()}


def over_ranks(means: Means) -> dict[str, float]:
    merged = Means()
    for totals in world.gather(means.totals):
        for name, (total, count) in totals.items():
            before = merged.totals.get(name, (0.0, 0.0))
            merged.totals[name] = (before[0] + total, before[1] + count)
    return merged.result()
