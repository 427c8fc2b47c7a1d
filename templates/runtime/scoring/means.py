"""Running means, by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from runtime.core.world import world
from runtime.slots import has, spec


class Means:
    """Weighted means by name. Not every batch or rank needs to give every name."""

    def __init__(self) -> None:
        self.totals, self.counts = Counter[str](), Counter[str]()

    def add(self, values: Mapping[str, Any], weight: Any) -> None:
        weight = weight and float(values.get("num_samples", weight))
        for name, value in values.items():
            if name != "num_samples" and weight:
                self.totals[name] += float(value) * weight
                self.counts[name] += weight

    def result(self) -> dict[str, float]:
        if has.distributed:
            totals, counts = Counter[str](), Counter[str]()
            for own_totals, own_counts in world.gather((self.totals, self.counts)):
                totals.update(own_totals)
                counts.update(own_counts)
            return {name: totals[name] / counts[name] for name in totals}
        else:
            return {name: self.totals[name] / self.counts[name] for name in self.totals}


def counted_samples(targets: Any, indices: Sequence[int]) -> int:
    """The samples that a batch really has, and that the loss does not ignore."""
    if not (indices and isinstance(targets, Tensor) and targets.dim()):
        return len(indices)
    is_counted = (targets != spec.ignored_label) | targets.is_floating_point()
    return int(is_counted.reshape(len(targets), -1).any(1).sum())
