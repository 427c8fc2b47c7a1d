"""Scoring further validation sets."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def score_further_sets(
    score: Callable[..., dict[str, float]], sets: Mapping[str, Any], work_dir: Path
) -> dict[str, float]:
    """Each set's metrics have its name before theirs, and its files a folder."""
    metrics: dict[str, float] = {}
    for name, dataset in sets.items():
        folder = work_dir / "val_sets" / name
        folder.mkdir(parents=True, exist_ok=True)
        own = score(dataset, output_dir=folder)
        metrics |= {f"{name}.{metric}": value for metric, value in own.items()}
    return metrics
