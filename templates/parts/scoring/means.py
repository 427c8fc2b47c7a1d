"""Running means, by name."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from parts.scoring.ranks import Gather, alone


class Means:
    """Weighted means by name. Not every batch or rank needs to give every name."""

    def __init__(self) -> None:
        self.totals = Counter[str]()
        self.counts = Counter[str]()

    def add(self, values: Mapping[str, Any], weight: Any) -> None:
        weight = weight and float(values.get("num_samples", weight))
        for name, value in values.items():
            if name != "num_samples" and weight:
                self.totals[name] += float(value) * weight
                self.counts[name] += weight

    def result(self, gather: Gather = alone) -> dict[str, float]:
        totals = Counter[str]()
        counts = Counter[str]()
        for own_totals, own_counts in gather((self.totals, self.counts)):
            totals.update(own_totals)
            counts.update(own_counts)
        return {name: totals[name] / counts[name] for name in totals}


def counted_samples(targets: Any, indices: Sequence[int], ignored: int) -> int:
    """The samples that a batch really has, and that the loss does not ignore."""
    if not (indices and isinstance(targets, Tensor) and targets.dim()):
        return len(indices)
    is_counted = (targets != ignored) | targets.is_floating_point()
    return int(is_counted.reshape(len(targets), -1).any(1).sum())


def with_values(metrics: Mapping[str, float]) -> dict[str, float]:
    """A metric without ground truth has none."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
