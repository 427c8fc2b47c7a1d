"""Running means, by name."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from parts.scoring.ranks import Gather, alone


class Means:
    """Weighted means by name. Not every batch or rank needs to give every name."""

    def __init__(self, sums_loss: bool = False) -> None:
        self.sums_loss = sums_loss  # Its batches' losses are sums, and so is the set's.
        self.totals: Any = Counter[str]()
        self.counts = Counter[str]()

    def add(self, values: Mapping[str, Any], weight: Any) -> None:
        weight = weight and float(values.get("num_samples", weight))
        for name, value in values.items():
            if name == "loss" and self.sums_loss and weight:
                self.totals[name] += float(value)
            elif name != "num_samples" and weight:
                self.totals[name] += float(value) * weight
                self.counts[name] += weight

    def result(self, gather: Gather = alone) -> dict[str, float]:
        totals = Counter[str]()
        counts = Counter[str]()
        for own_totals, own_counts in gather((self.totals, self.counts)):
            totals.update(own_totals)
            counts.update(own_counts)
        return {name: totals[name] / counts.get(name, 1) for name in totals}


def with_values(metrics: Mapping[str, float]) -> dict[str, float]:
    """A metric without ground truth has none."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
