"""Taking readings in rounds, and printing each beside its ratio to a baseline."""

import random
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import TypeVar

T = TypeVar("T")
CONTROL = "Control: the same again"


def in_rounds(
    contestants: Mapping[str, Callable[[], T]], rounds: int
) -> dict[str, list[T]]:
    """Each round has another order, so that no place in it favours a contestant."""
    readings: dict[str, list[T]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name in random.sample(list(contestants), len(contestants)):
            readings[name].append(contestants[name]())
    return readings


def print_table(title: str, unit: str, readings: Mapping[str, Sequence[float]]) -> None:
    """Medians over the rounds. A ratio is to the first contestant, within one round."""
    baseline = next(iter(readings.values()))
    print(f"\n| {title} | {unit} | Ratio | Lowest to highest |\n|---|---|---|---|")
    for name, own in readings.items():
        ratios = [value / base for value, base in zip(own, baseline, strict=True)]
        spread = f"{min(ratios):.3g} to {max(ratios):.3g}"
        figures = f"{median(own):.4g} | {median(ratios):.3f} | {spread}"
        print(f"| {name} | {figures} |", flush=True)
